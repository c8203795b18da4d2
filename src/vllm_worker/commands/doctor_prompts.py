"""Tries, for `doctor`, the tokenizer and the chat templates as a worker would."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from vllm_worker.engine.device import installed_version
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.settings import Settings
from vllm_worker.startup.models.inventories import OWN_ADAPTER
from vllm_worker.store.inventory import Inventory
from vllm_worker.store.survey import read_config
from vllm_worker.store.verify.check import is_multimodal
from vllm_worker.store.verify.weights import is_weight
from vllm_worker.store.view import build_view
from vllm_worker.system import environment
from vllm_worker.vllm_facts.flag_names import FlagName

_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_NOT_TRIED = "The tokenizer and chat template were not tried"


def prompt_notes(settings: Settings, inventories: dict[str, Inventory]) -> list[str]:
    """Returns notes for the report. Raises WorkerError if the start or every chat would fail."""
    flags, inventory = settings.flags, inventories.get("tokenizer") or inventories.get("model")
    if (
        inventory is None
        or flags.get(FlagName.SKIP_TOKENIZER_INIT)
        or not _has_template(settings, inventory)
    ):
        return []
    if any(not is_weight(file.name) for file in inventory.missing):
        return [f"{_NOT_TRIED}: they are not on disk. `vllm-worker fetch` gets them."]
    if not installed_version("transformers"):
        return [f"{_NOT_TRIED}: transformers is not installed."]
    problem = _unreadable(inventory)
    if problem:
        return [f"{_NOT_TRIED}: tokenizer.json cannot be read here ({problem})."]
    with tempfile.TemporaryDirectory() as scratch:
        adapters = {
            name: _linked(inventories[key], Path(scratch, f"adapter-{number}"))
            for number, (key, name) in enumerate(_adapter_names(settings).items())
            if key in inventories and all(is_weight(file.name) for file in inventories[key].missing)
        }
        subject = _about_the_model(settings, inventories.get("model", inventory))
        subject |= {"folder": _linked(inventory, Path(scratch, "tokenizer")), "adapters": adapters}
        trial = subprocess.run(
            [sys.executable, "-m", "vllm_worker.engine.prompts.examination"],
            input=json.dumps(subject).encode(),
            env=environment.read() | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            check=False,
        )
    if trial.returncode:  # vLLM loads some tokenizers that transformers alone cannot
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return [f"{_NOT_TRIED}: {cause[:300]}"]
    verdict = json.loads(trial.stdout)
    if verdict["error"]:
        code, message, hint = verdict["error"]
        raise WorkerError(code, message, hint, Blame.DEPLOYMENT)
    return list(verdict["notes"])


def _has_template(settings: Settings, inventory: Inventory) -> bool:
    """False for tokenizers that build their prompts in code, such as Mistral's."""
    mode = settings.flags.get(FlagName.TOKENIZER_MODE) or "auto"
    findings = inventory.findings
    is_mistrals = findings.needs_mistral_tokenizer or findings.weight_format == "mistral"
    return mode in ("hf", "slow") or (mode == "auto" and not is_mistrals)


def _unreadable(inventory: Inventory) -> str | None:
    """Returns the reason why tokenizer.json cannot be loaded, without the slow import of
    transformers.
    """
    from tokenizers import Tokenizer

    path = inventory.files.path("tokenizer.json")
    try:
        if path and "tokenizer.json" not in inventory.findings.rewritten:
            Tokenizer.from_file(str(path))
    except Exception as error:  # it raises no narrower kind
        return str(error)[:200]
    return None


def _adapter_names(settings: Settings) -> dict[str, str]:
    modules = settings.flags.get(FlagName.LORA_MODULES) or ()
    names = {f"lora:{index}": module["name"] for index, module in enumerate(modules)}
    has_owners_template = bool(settings.flags.get(FlagName.CHAT_TEMPLATE))
    return names if has_owners_template else names | {OWN_ADAPTER: settings.model}


def _about_the_model(settings: Settings, inventory: Inventory) -> dict[str, object]:
    flags = settings.flags
    overrides, template = flags.get(FlagName.HF_OVERRIDES), flags.get(FlagName.CHAT_TEMPLATE)
    config = inventory.findings.config or read_config(inventory, "config.json")
    config = config | (overrides if isinstance(overrides, dict) else {})
    is_pooling = flags.get("runner") == "pooling" or "modules.json" in inventory.files.names
    generation = read_config(inventory, "generation_config.json") or config
    size = config.get("vocab_size")
    # A name with no Jinja in it is that of one of vLLM's own templates.
    is_built_in = bool(template) and "{" not in str(template)
    return {
        "template": template,
        "tries_template": not is_built_in and config.get("model_type") != "gpt_oss",
        "variables": flags.get(FlagName.DEFAULT_CHAT_TEMPLATE_KWARGS) or {},
        "embeddings": size if isinstance(size, int) and not is_multimodal(config) else 0,
        "generation_ends": generation.get("eos_token_id"),
        "generates": not is_pooling
        and any(str(name).endswith(_GENERATING) for name in config.get("architectures") or ()),
        "is_multimodal": is_multimodal(config),
        "trust_remote_code": bool(flags.get(FlagName.TRUST_REMOTE_CODE)),
    }


def _linked(inventory: Inventory, folder: Path) -> str:
    visible = inventory.files.names - inventory.findings.hidden
    build_view(folder, inventory.files.paths(visible), inventory.findings.rewritten)
    return str(folder)
