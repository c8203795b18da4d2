"""Which variables go to an endpoint, and how they are shown."""

import json
import re
from collections.abc import Mapping

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.privacy import secrets
from vllm_worker.settings.load import misspelt_variables, settable_variables
from vllm_worker.system.variable_text import usable_variables
from vllm_worker.vllm_facts.facts import Facts

# In a shell, these describe that machine or give access to a model.
_LOCAL = frozenset({"BASE_PATH", "LOCAL_CACHE_DIR", "DOWNLOAD_DIR", "HANDLER_FILE"})
_LISTENER = frozenset({"HOST", "PORT", "PORT_HEALTH", "API_KEY", "VLLM_API_KEY"})
_TOKENS = frozenset({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})
_RUNPOD_SECRET = re.compile(r"\{\{ *RUNPOD_SECRET_\w+ *\}\}")


def workers_variables(environ: Mapping[str, str], facts: Facts) -> dict[str, str]:
    """The shell's variables that would change what a worker does."""
    given = usable_variables(environ)
    names = given.keys() & settable_variables(facts) - _LOCAL - _LISTENER - _TOKENS
    return {name: given[name] for name in sorted(names)}


def for_checking_here(
    env: Mapping[str, str], environ: Mapping[str, str], facts: Facts
) -> dict[str, str]:
    """An endpoint's settings, with this machine's folders and its access to the model."""
    left_out = settable_variables(facts) - _LOCAL - _TOKENS
    access = {name: value for name, value in environ.items() if name not in left_out}
    for_workers_only = _LOCAL | _LISTENER | {"VLLM_CONFIG_FILE"}
    return access | {
        name: value
        for name, value in env.items()
        if not (_RUNPOD_SECRET.search(value) or name in for_workers_only)
    }


def check_names(env: Mapping[str, str], before: Mapping[str, str], facts: Facts) -> None:
    """Refuses a new variable that looks like a misspelt setting."""
    faults = misspelt_variables({n: v for n, v in env.items() if n not in before}, facts)
    hint = "Correct it. If it is your handler's own, give it a name that is less like a setting."
    if "MODEL_NAME" in env:
        faults, hint = ["MODEL_NAME is among the variables."], "Give the model by itself instead."
    if faults:
        raise WorkerError(Code.INVALID_SETTINGS, " ".join(faults), hint, Blame.DEPLOYMENT)


def shown(name: str, value: str, *, is_secret: bool = False) -> str:
    if _RUNPOD_SECRET.fullmatch(value):
        return value
    return secrets.MASK if is_secret else secrets.shown(name, value)


def without_secrets(text: str, variables: Mapping[str, str]) -> str:
    """Masks the secret variables in text from RunPod, which may quote the request."""
    for name, value in variables.items():
        if value and shown(name, value) != value:
            for spelling in (value, json.dumps(value)[1:-1]):
                text = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", secrets.MASK, text)
    return text
