"""What can be learnt of a model from its listing, its config and its headers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.settings import Settings, load_settings
from vllm_worker.sizing import Weights, with_overrides
from vllm_worker.sizing.adapters import reserved_for_adapters
from vllm_worker.sizing.config import Config, with_quant_file
from vllm_worker.sizing.gpu_needs import gpu_need
from vllm_worker.sizing.kv_cache import kv_cache
from vllm_worker.sizing.weights import expert_padding_bytes, loaded_bytes
from vllm_worker.startup.models.inventories import check_it_can_run, lora_flags, survey_models
from vllm_worker.startup.models.model_files import open_store
from vllm_worker.store.inventory import Inventory
from vllm_worker.store.measure import weight_headers, weight_sizes
from vllm_worker.store.survey import read_config, with_promises, with_remote_config
from vllm_worker.store.verdict import inventory_error
from vllm_worker.store.verify.adapter import CONFIG as ADAPTER_CONFIG
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName
from vllm_worker.vllm_facts.images import NEWEST_RELEASE, release_of

_HEADER_SECONDS = 1.0


@dataclass(frozen=True)
class ModelProfile:
    settings: Settings
    inventories: Mapping[str, Inventory]
    config: Config
    weights_bytes: int  # once loaded, with any draft model
    files_bytes: int
    lora_flags: Mapping[str, object]  # what a worker adds to make room for adapters
    faults: list[WorkerError]  # these stop a worker and `deploy`, but `plan` only warns of them


def profile_model(variables: Mapping[str, str], facts: Facts) -> ModelProfile:
    """Downloads no weights and writes nothing."""
    settings = load_settings(variables, facts)
    inventories = {}
    for item in survey_models(open_store(settings), settings, facts):
        if isinstance(item.inventory, WorkerError):
            raise item.inventory
        inventories[item.wanted.key] = with_remote_config(with_promises(item.inventory))
    errors = map(inventory_error, inventories.values())
    faults = [_with_newer_vllm_hint(error, facts) for error in errors if error]
    if "model" not in inventories or not sum(weight_sizes(inventories["model"]).values()):
        if faults:
            raise faults[0]
        message = f"The size of {settings.model} cannot be known: vLLM reads its weights itself."
        hint = "Plan a copy on the Hub, in a folder or in a bucket, with LOAD_FORMAT unset."
        raise WorkerError(Code.MODEL_NOT_FOUND, message, hint, Blame.DEPLOYMENT)
    check_it_can_run(settings, facts, inventories, gpus=())
    configs = {key: _config(inventories[key]) for key in ("model", "draft") if key in inventories}
    configs["model"] = with_overrides(configs["model"], settings.flags)
    loaded = sum(
        _loaded_bytes(inventories[key], config, settings) for key, config in configs.items()
    )
    files = sum(
        size for inventory in inventories.values() for size in weight_sizes(inventory).values()
    )
    adapters = [each for each in inventories.values() if each.needs.role == "adapter"]
    adapter_configs = [read_config(each, ADAPTER_CONFIG) for each in adapters]
    lora = lora_flags(settings, facts, adapter_configs, configs["model"])
    return ModelProfile(settings, inventories, configs["model"], loaded, files, lora, faults)


def _with_newer_vllm_hint(error: WorkerError, facts: Facts) -> WorkerError:
    release = release_of(facts.vllm_version)
    if error.code != Code.UNSUPPORTED_ARCHITECTURE or release == NEWEST_RELEASE:
        return error
    more = f"This check was for vLLM {release}. For a newer image, pass --vllm {NEWEST_RELEASE}."
    return error.copy(hint=f"{error.hint} {more}")


def _config(inventory: Inventory) -> Config:
    config = inventory.findings.config or read_config(inventory, "config.json")
    beside = read_config(inventory, "hf_quant_config.json")
    return with_quant_file(config or _mistral_config(inventory), beside)


def _mistral_config(inventory: Inventory) -> Config:
    """Mistral's params.json, with the keys of a config.json."""
    names = {"n_kv_heads": "num_key_value_heads", "hidden_dim": "intermediate_size"}
    own = read_config(inventory, "params.json")
    return {"dtype": "bfloat16"} | {names.get(key, key): value for key, value in own.items()}


def _loaded_bytes(inventory: Inventory, config: Config, settings: Settings) -> int:
    weights = Weights(weight_sizes(inventory), lambda: weight_headers(inventory, _HEADER_SECONDS))
    return loaded_bytes(weights, config, settings.flags) + expert_padding_bytes(config)


def warnings_for(model: ModelProfile) -> Iterator[str]:
    flags = model.settings.flags
    doubt = kv_cache(model.config, flags).doubt
    if doubt:
        yield f"The layout of this model's KV cache is unknown: {doubt}. The contexts are a guess."
    room = reserved_for_adapters(model.config, {**flags, **model.lora_flags})
    if room:
        yield f"{room / 1e9:.1f} GB are counted for adapters. MAX_LORAS and MAX_LORA_RANK set that."
    need = gpu_need(model.config, flags)
    if need:
        yield f"{need} Pools with older GPUs are left out."
    if flags.get(FlagName.SPECULATIVE_CONFIG):
        yield "A draft model's weights are counted, but not its cache."
    yield from model.settings.warnings
    yield from (f"A worker would not start. {fault}" for fault in model.faults)
