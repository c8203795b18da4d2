"""Send every model that the settings name through the store, and tell the engine where they are."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_worker.engine.device import Gpu
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.settings import Settings
from vllm_worker.startup.library_environment import prepare_for_store
from vllm_worker.startup.models.inventories import (
    OWN_ADAPTER,
    Surveyed,
    check_it_can_run,
    lora_flags,
    survey_models,
    uses_modelscope,
)
from vllm_worker.store import (
    Access,
    Folder,
    Places,
    Resolved,
    Store,
    find_places,
    parse_reference,
)
from vllm_worker.store.arrival import EarlyView
from vllm_worker.store.audit import Audit, mending
from vllm_worker.store.download.source_choice import open_source
from vllm_worker.store.inventory import Prepared
from vllm_worker.store.reference import COMMIT
from vllm_worker.store.rewrites import Sighting
from vllm_worker.store.verify.adapter import trains_a_tower
from vllm_worker.store.verify.check import is_multimodal
from vllm_worker.store.wanted import left_to_vllm
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName

logger = logging.getLogger(__name__)

# vLLM formats these models' chats in code.
_CHAT_WITHOUT_TEMPLATE = ("DeepseekV32", "DeepseekV4", "GptOss", "Grok")


@dataclass(frozen=True)
class Models:
    flags: dict[str, object]  # overrides for Settings.flags; None drops a flag
    own_adapter: Path | None  # what MODEL_NAME names, if that is an adapter
    config: dict[str, Any]
    folders: list[Path]
    weight_files: list[Path]
    sightings: list[Sighting]
    identity: str
    has_chat_template: bool  # false only if chat requests are sure to fail
    report: dict[str, Any]


def places_for(settings: Settings, *, bake: bool = False) -> Places:
    return find_places(
        settings.variables,
        base_path=settings.base_path,
        local_dir=settings.local_cache_dir,
        read_only_local_dir=settings.read_only_cache_dir,
        download_dir=settings.flags.get(FlagName.DOWNLOAD_DIR),
        on_platform=settings.on_platform,
        bake=bake,
    )


def access_for(settings: Settings) -> Access:
    token = settings.hf_token.get_secret_value() if settings.hf_token else None
    return Access(token, settings.variables)


def open_store(
    settings: Settings,
    places: Places | None = None,
    on_pace: Callable[[float], None] = lambda _: None,
) -> Store:
    places = places or places_for(settings)
    prepare_for_store(settings, places)
    return Store(
        places, replace(access_for(settings), on_pace=on_pace), refresh=settings.model_refresh
    )


def fetch_models(store: Store, settings: Settings, facts: Facts) -> dict[str, Prepared]:
    def attempt() -> dict[str, Prepared]:
        prepared = _prepare_all(store, survey_models(store, settings, facts))
        whole = {key: store.complete(ready) for key, ready in prepared.items()}
        Audit(whole.values()).run()
        return whole

    return mending(attempt)


def _prepare_all(store: Store, surveyed: list[Surveyed]) -> dict[str, Prepared]:
    prepared, errors = {}, []
    for item in surveyed:
        try:
            if isinstance(item.inventory, WorkerError):
                raise item.inventory
            prepared[item.wanted.key] = store.prepare(item.inventory)
        except WorkerError as error:
            errors.append(error)
    if errors:
        # A fault of the deployment outlasts a retry, so it decides what happens next.
        errors.sort(key=lambda error: error.blame is not Blame.DEPLOYMENT)
        message = "\n".join(dict.fromkeys(error.message for error in errors))
        hint = " ".join(dict.fromkeys(error.hint for error in errors))
        raise WorkerError(errors[0].code, message, hint, errors[0].blame) from errors[0]
    return prepared


def resolve_models(
    settings: Settings,
    facts: Facts,
    on_download: Callable[[], None] = lambda: None,
    *,
    gpus: Sequence[Gpu] = (),
    on_pace: Callable[[float], None] = lambda _: None,
    on_hashing: Callable[[], None] = lambda: None,
) -> Models:
    """Blocks until all is on disk, and every file whose hash is known has that hash."""

    def attempt() -> Models:
        models, prepared = gather_models(settings, facts, on_download, gpus=gpus, on_pace=on_pace)
        on_hashing()
        Audit(prepared).run()
        return models

    return mending(attempt)


def gather_models(
    settings: Settings,
    facts: Facts,
    on_download: Callable[[], None],
    *,
    gpus: Sequence[Gpu],
    on_pace: Callable[[float], None],
    on_arriving: Callable[[Models], None] | None = None,
) -> tuple[Models, list[Prepared]]:
    """Blocks until all is on disk. Weights that were there already are yet to be audited.

    `on_download` is called once, before any bulk download. `on_arriving` is called when only the
    model's own weights are to come, if the engine can start without them.
    """
    store = open_store(settings, on_pace=on_pace)
    prepared = _prepare_all(store, survey_models(store, settings, facts))
    check_it_can_run(settings, facts, {key: item.inventory for key, item in prepared.items()}, gpus)
    if any(item.inventory.missing for item in prepared.values()):
        on_download()
    whole = {key: store.complete(item) for key, item in prepared.items() if key != "model"}
    resolved = {key: store.present(item) for key, item in whole.items()}
    if "model" not in prepared:
        return _models(settings, facts, resolved), list(whole.values())

    def with_model(model: Resolved) -> Models:
        return _models(settings, facts, {"model": model, **resolved})

    early = EarlyView(store, lambda model: on_arriving(with_model(model))) if on_arriving else None
    model = store.complete(prepared["model"], early)
    ready = store.present(model)
    if early:
        ready = replace(ready, sightings=list(dict.fromkeys(early.sightings + ready.sightings)))
    return with_model(ready), [model, *whole.values()]


def _models(settings: Settings, facts: Facts, resolved: dict[str, Resolved]) -> Models:
    described = resolved.get("hf_config_path") or resolved.get("model")
    config = described.config if described else {}
    identities = [settings.model if "model" not in resolved else ""]
    identities += [f"{key}={item.identity}" for key, item in resolved.items()]
    adapters = [item for item in resolved.values() if item.report["role"] == "adapter"]
    lora = lora_flags(settings, facts, [item.config for item in adapters], config)
    tower = FlagName.ENABLE_TOWER_CONNECTOR_LORA
    if any(trains_a_tower(path) for item in adapters for path in item.weight_files):
        lora[tower] = settings.flags.get(tower, True)
    if FlagName.MAX_LORA_RANK in lora:
        logger.info("MAX_LORA_RANK is %d, for the adapters", lora[FlagName.MAX_LORA_RANK])
    return Models(
        flags=_engine_flags(settings, resolved) | lora,
        own_adapter=resolved[OWN_ADAPTER].path if OWN_ADAPTER in resolved else None,
        config=config,
        folders=[item.path for item in resolved.values()],
        weight_files=[path for item in resolved.values() for path in item.weight_files],
        sightings=[each for item in resolved.values() for each in item.sightings],
        identity=hashlib.sha256("\n".join(identities).encode()).hexdigest()[:32],
        has_chat_template=_can_chat(settings, config, resolved),
        report={
            "commit": resolved["model"].report["commit"] if "model" in resolved else None,
            "models": [item.report for item in resolved.values()],
        },
    )


def _engine_flags(settings: Settings, resolved: dict[str, Resolved]) -> dict[str, object]:
    paths = {key: str(item.path) for key, item in resolved.items()}
    flags: dict[str, object] = {"model": settings.model}
    if "model" in paths:
        flags |= dict.fromkeys((FlagName.REVISION, FlagName.CODE_REVISION, FlagName.DOWNLOAD_DIR))
        tokenizer = settings.flags.get(FlagName.TOKENIZER)
        load_format = str(settings.flags.get(FlagName.LOAD_FORMAT))
        if not tokenizer or not left_to_vllm(tokenizer, load_format, uses_modelscope(settings)):
            flags |= dict.fromkeys((FlagName.TOKENIZER, FlagName.TOKENIZER_REVISION))
    flags |= {key: paths[key] for key in ("model", "tokenizer", "hf_config_path") if key in paths}
    tokenizer_files = resolved.get("tokenizer") or resolved.get("model")
    if tokenizer_files and tokenizer_files.needs_mistral_tokenizer:
        flags[FlagName.TOKENIZER_MODE] = settings.flags.get(FlagName.TOKENIZER_MODE, "mistral")
    adapters = settings.flags.get(FlagName.LORA_MODULES)
    if adapters:
        flags[FlagName.LORA_MODULES] = [
            {**adapter, "path": paths[f"lora:{index}"]} for index, adapter in enumerate(adapters)
        ]
    speculation = settings.flags.get(FlagName.SPECULATIVE_CONFIG) or {}
    if "draft" in paths or speculation.get("model") == settings.model:
        kept = {k: v for k, v in speculation.items() if k not in ("revision", "code_revision")}
        flags[FlagName.SPECULATIVE_CONFIG] = {
            **kept,
            "model": paths.get("draft", flags[FlagName.MODEL]),
        }
    return flags


def _can_chat(settings: Settings, config: dict[str, Any], resolved: dict[str, Resolved]) -> bool:
    tokenizer = resolved.get("tokenizer") or resolved.get("model")
    return bool(
        tokenizer is None
        or tokenizer.has_chat_template
        or settings.flags.get(FlagName.CHAT_TEMPLATE)
        or settings.flags.get(FlagName.TOKENIZER_MODE) not in (None, "auto", "hf", "slow")
        or is_multimodal(config)  # vLLM ships templates for several of these
        or "speculators_config" in config
        or any(name in str(config.get("architectures")) for name in _CHAT_WITHOUT_TEMPLATE)
    )


def warn_if_moved(models: Models, settings: Settings) -> None:
    """Warns if a cached model's branch has a newer commit. Uses the network, and never raises."""
    # A worker with no network is serving well, and retries would fill its log with warnings.
    access = replace(access_for(settings), retry_listing=False)
    for entry in models.report["models"]:
        name, revision, commit = entry["name"], entry["revision"], entry["commit"]
        if not entry["from_cache"] or COMMIT.fullmatch(revision) or not COMMIT.fullmatch(commit):
            continue
        try:
            remote = parse_reference(name, revision)
            assert not isinstance(remote, Folder)
            latest = open_source(remote, access).list(revision).commit
        except Exception as error:
            logger.debug("Could not ask whether %s has moved: %s", name, error)
            continue
        if latest != commit:
            logger.warning(
                "%s has moved: %s is now %s, and the cached %s is being served."
                " Set MODEL_REFRESH=true to follow it at start.",
                *(name, revision, latest[:12], commit[:12]),
            )
