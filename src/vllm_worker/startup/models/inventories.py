"""An inventory for each model that the settings name, and whether this worker could run them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.engine.device import Gpu
from vllm_worker.engine.packages import check_quantization, check_quantization_plugins
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.settings import Settings
from vllm_worker.settings.paths import on_this_mount
from vllm_worker.sizing import Weights, check_bounds, check_fit, with_overrides
from vllm_worker.sizing.adapters import usual_room
from vllm_worker.sizing.config import quantization
from vllm_worker.store import Needs, Store
from vllm_worker.store.adapter_fit import check_adapters
from vllm_worker.store.inventory import Inventory
from vllm_worker.store.measure import weight_headers, weight_sizes
from vllm_worker.store.needs import faults_error
from vllm_worker.store.survey import read_config
from vllm_worker.store.verify import adapter
from vllm_worker.store.verify.tensors import find_missing_head
from vllm_worker.store.wanted import Wanted, wanted_models
from vllm_worker.system.environment import is_switched_on
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName

logger = logging.getLogger(__name__)

_HEADER_SECONDS = 5
OWN_ADAPTER = "adapter"  # the key of an adapter that MODEL_NAME names


@dataclass(frozen=True)
class Surveyed:
    wanted: Wanted
    inventory: Inventory | WorkerError


def uses_modelscope(settings: Settings) -> bool:
    return is_switched_on(settings.variables, "VLLM_USE_MODELSCOPE")


def survey_models(store: Store, settings: Settings, facts: Facts) -> list[Surveyed]:
    """Writes nothing. An adapter as the model brings its base, and is checked against that."""

    def wanted_for(name: str, origin: str | None, **changes: object) -> list[Wanted]:
        flags = {**settings.flags, **changes}
        return wanted_models(name, origin, flags, facts, uses_modelscope(settings))

    wanted = wanted_for(settings.model, settings.model_origin)
    first = _surveyed(store, wanted[0]) if wanted and wanted[0].key == "model" else None
    inventory = first.inventory if first else None
    if first and isinstance(inventory, Inventory) and adapter.is_adapter(inventory.files):
        own = replace(wanted[0], key=OWN_ADAPTER, needs=Needs("adapter"))
        config = read_config(inventory, adapter.CONFIG)
        base = settings.lora_base_model or config.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            return [first]
        logger.info("%s is an adapter, and is served on %s", settings.model, base)
        changes = {"revision": None if settings.lora_base_model else config.get("revision")}
        # It was trained with its own tokenizer and chat template, where it has them.
        has_own = "tokenizer.json" in {*inventory.files.names, *(inventory.files.sizes or ())}
        if has_own and FlagName.TOKENIZER not in settings.flags:
            changes |= {"tokenizer": own.name, FlagName.TOKENIZER_REVISION: own.revision}
        wanted = [*wanted_for(on_this_mount(base, settings.base_path), None, **changes), own]
        first = _as_base(_surveyed(store, wanted[0]), settings)
    elif settings.lora_base_model:
        logger.warning("LORA_BASE_MODEL is not used: MODEL_NAME is no adapter.")
    others = [_surveyed(store, item) for item in wanted[1 if first else 0 :]]
    return [first, *others] if first else others


def _surveyed(store: Store, wanted: Wanted) -> Surveyed:
    try:
        return Surveyed(
            wanted, store.survey(wanted.reference(), wanted.needs, wanted.origin_reference())
        )
    except WorkerError as error:
        return Surveyed(wanted, error)


def _as_base(base: Surveyed, settings: Settings) -> Surveyed:
    inventory = base.inventory
    error: WorkerError | None
    if isinstance(inventory, WorkerError):
        error = inventory
    else:
        error = None if inventory.files.copies else inventory.obstacle
    if error is None:
        return base
    message = f"The base of the adapter {settings.model} cannot be had. {error.message}"
    hint = f"{error.hint} LORA_BASE_MODEL names another base."
    return Surveyed(base.wanted, error.copy(message=message, hint=hint))


def check_it_can_run(
    settings: Settings, facts: Facts, inventories: dict[str, Inventory], gpus: Sequence[Gpu]
) -> None:
    flags = settings.flags
    configs = {
        key: p.findings.config or read_config(p, "config.json") for key, p in inventories.items()
    }
    methods = [quantization(config).get("quant_method") for config in configs.values()]
    methods += [flags.get(FlagName.QUANTIZATION), flags.get(FlagName.LOAD_FORMAT)]
    check_quantization_plugins(methods, facts)
    adapters = [p for p in inventories.values() if p.needs.role == "adapter"]
    check_adapters(adapters, inventories.get("model"))
    lora_flags(settings, facts, [read_config(p, adapter.CONFIG) for p in adapters], {})
    if "model" not in inventories:
        return
    inventory, config = inventories["model"], configs.get("hf_config_path", configs["model"])
    changed = with_overrides(config, flags)
    check_quantization(quantization(changed), flags.get(FlagName.QUANTIZATION), facts)
    check_quantization(quantization(configs.get("draft", {})), None, facts)
    fault = _generates(flags, inventory) and find_missing_head(
        inventory.files, inventory.findings, changed
    )
    if fault:
        raise faults_error(f"{settings.model} cannot be loaded", [fault], "", Blame.DEPLOYMENT)
    may_be_longer = is_switched_on(settings.variables, "VLLM_ALLOW_LONG_MAX_MODEL_LEN")
    if inventory.findings.weight_format != "mistral":  # which goes by params.json
        check_bounds(config, flags, may_be_longer=may_be_longer)
    share = flags.get(
        FlagName.GPU_MEMORY_UTILIZATION, facts.flags[FlagName.GPU_MEMORY_UTILIZATION].default
    )
    if not share or flags.get(FlagName.KV_CACHE_MEMORY_BYTES):  # vLLM then takes what it needs
        share = 1
    weights = Weights(weight_sizes(inventory), lambda: weight_headers(inventory, _HEADER_SECONDS))
    check_fit(weights, config, flags, [gpu.total_bytes for gpu in gpus], share)


def _generates(flags: Mapping[str, object], inventory: Inventory) -> bool:
    """Whether the model surely generates text. vLLM takes a Sentence Transformers one to pool."""
    is_converted = flags.get(FlagName.CONVERT, "auto") not in ("auto", "none")
    runner = flags.get(FlagName.RUNNER, "auto")
    if runner == "auto":
        return not is_converted and "modules.json" not in inventory.files.names
    return bool(runner == "generate")


def lora_flags(
    settings: Settings, facts: Facts, configs: list[dict[str, Any]], model: Mapping[str, Any]
) -> dict[str, Any]:
    """Flags that make room for adapters with these configs, and for later ones."""
    if not configs and not settings.lora_sources:
        return {}
    flags: dict[str, Any] = {FlagName.ENABLE_LORA: True}
    if settings.lora_sources:
        own = settings.flags
        batched, rank = usual_room(
            model, own.get(FlagName.MAX_LORAS), own.get(FlagName.MAX_LORA_RANK)
        )
        batched = own.get(FlagName.MAX_LORAS) or min(
            batched, own.get(FlagName.MAX_CPU_LORAS, batched)
        )
        usual = {
            FlagName.MAX_LORA_RANK: rank,
            FlagName.MAX_LORAS: batched,
            FlagName.MAX_CPU_LORAS: max(16, batched),
        }
        flags |= {name: value for name, value in usual.items() if name not in settings.flags}
    flag = facts.flags[FlagName.MAX_LORA_RANK]
    needed = max(map(adapter.rank_of, configs), default=0)
    if needed > {**flags, **settings.flags}.get(flag.name, flag.default):
        enough = [int(rank) for rank in flag.choices if int(rank) >= needed]
        if not enough:
            message = f"An adapter has rank {needed}, and vLLM serves up to {flag.choices[-1]}."
            hint = "Merge the adapter into its base model, and serve that."
            raise WorkerError(Code.ADAPTER_UNUSABLE, message, hint, Blame.DEPLOYMENT)
        flags[flag.name] = min(enough)
    return flags
