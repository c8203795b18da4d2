"""Which variables go to an endpoint, and how they are shown."""

import json
import re
from collections.abc import Mapping

from vllm_worker.privacy import secrets
from vllm_worker.settings.load import settable_variables
from vllm_worker.system.variable_text import usable_variables
from vllm_worker.vllm_facts.facts import Facts

# In a shell, these describe that machine or hold secrets. They are sent only if --env names them.
_LOCAL_ONLY = frozenset(
    {"BASE_PATH", "LOCAL_CACHE_DIR", "DOWNLOAD_DIR", "HANDLER_FILE", "VLLM_CONFIG_FILE"}
    | {"HOST", "PORT", "PORT_HEALTH", "API_KEY", "VLLM_API_KEY", "LOG_LEVEL"}
    | {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}
)
_RUNPOD_SECRET = re.compile(r"\{\{ *RUNPOD_SECRET_\w+ *\}\}")


def workers_variables(environ: Mapping[str, str], facts: Facts) -> dict[str, str]:
    given = usable_variables(environ)
    return {
        name: given[name] for name in sorted(given.keys() & settable_variables(facts) - _LOCAL_ONLY)
    }


def for_checking_here(variables: Mapping[str, str]) -> dict[str, str]:
    """An endpoint's variables, without those that mean something only on its workers."""
    return {
        name: value
        for name, value in variables.items()
        if not _RUNPOD_SECRET.search(value) and (name not in _LOCAL_ONLY or name == "HF_TOKEN")
    }


def shown(name: str, value: str) -> str:
    return value if _RUNPOD_SECRET.fullmatch(value) else secrets.shown(name, value)


def without_secrets(text: str, variables: Mapping[str, str]) -> str:
    """Masks the secret variables in an error from RunPod, which may quote the request."""
    for name, value in variables.items():
        if value and shown(name, value) != value:
            for spelling in (value, json.dumps(value)[1:-1]):
                text = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", secrets.MASK, text)
    return text
