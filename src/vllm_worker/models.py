"""Send every model that the settings name through the store, and tell the engine where they are."""

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_worker.errors import Blame, WorkerError
from vllm_worker.facts import Facts
from vllm_worker.settings import Settings
from vllm_worker.store import (
    Access,
    Folder,
    Needs,
    Places,
    Reference,
    Remote,
    Resolved,
    Store,
    find_places,
    parse_reference,
    writable_environment,
)
from vllm_worker.store.check import is_multimodal
from vllm_worker.store.plan import open_source
from vllm_worker.store.reference import COMMIT
from vllm_worker.store.store import Prepared

logger = logging.getLogger(__name__)

_STREAMING_LOADERS = ("runai_streamer", "runai_streamer_sharded", "tensorizer")
_WEIGHTS_ELSEWHERE = ("dummy", "ipc_cache")
# For these methods of speculation, "model" names the method or a class.
_WITHOUT_DRAFT = (
    "ngram",
    "ngram_gpu",
    "[ngram]",
    "suffix",
    "extract_hidden_states",
    "custom_class",
)
# vLLM formats these models' chats in code.
_CHAT_WITHOUT_TEMPLATE = ("DeepseekV32", "DeepseekV4", "GptOss", "Grok")


@dataclass(frozen=True)
class Models:
    flags: dict[str, Any]  # overrides for Settings.flags; None drops a flag
    config: dict[str, Any]
    weight_files: list[Path]
    identity: str
    has_chat_template: bool  # false only if chat requests are sure to fail
    report: dict[str, Any]


@dataclass(frozen=True)
class Wanted:
    """One model, tokenizer, adapter or draft model that the settings name."""

    key: str
    name: str
    revision: str | None
    needs: Needs
    origin: str | None = None

    def reference(self) -> Reference:
        return parse_reference(self.name, self.revision)

    def origin_reference(self) -> Remote | None:
        if not self.origin:
            return None
        if not isinstance(self.reference(), Folder):
            logger.warning("MODEL_ORIGIN is not used: it only completes a model that is a folder.")
            return None
        origin = parse_reference(self.origin, self.revision)
        if isinstance(origin, Folder):
            message = f"MODEL_ORIGIN is the folder {origin}."
            hint = "Set it to a Hub id, or to an s3:// or tos:// URI."
            raise WorkerError("model_name_invalid", message, hint, Blame.DEPLOYMENT)
        return origin


def _is_true(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() in ("1", "true", "yes", "on")


def _places(settings: Settings, bake: bool = False) -> Places:
    return find_places(
        os.environ,
        base_path=settings.base_path,
        local_dir=settings.local_cache_dir,
        download_dir=settings.flags.get("download_dir"),
        on_platform=settings.on_platform,
        bake=bake,
    )


def access_for(settings: Settings) -> Access:
    token = settings.hf_token.get_secret_value() if settings.hf_token else None
    return Access(token, offline=_is_true("HF_HUB_OFFLINE") or _is_true("TRANSFORMERS_OFFLINE"))


def open_store(settings: Settings, *, bake: bool = False, access: Access | None = None) -> Store:
    places = _places(settings, bake)
    # The Hub's Xet client keeps its logs under HF_HOME, which may be read-only.
    os.environ.setdefault("HF_XET_CACHE", str(places.local_dir / "hf-xet-cache"))
    return Store(places, access or access_for(settings), refresh=settings.model_refresh)


def engine_environment(settings: Settings) -> dict[str, str]:
    environment = writable_environment(_places(settings), os.environ)
    if settings.hf_token:
        environment["HF_TOKEN"] = settings.hf_token.get_secret_value()
    return environment


def _left_to_vllm(name: str, load_format: str) -> bool:
    scheme = name.partition("://")[0].lower() if "://" in name else None
    if scheme is None:
        return _is_true("VLLM_USE_MODELSCOPE") and not os.path.isdir(name)
    return scheme in ("gs", "az") or (scheme == "s3" and load_format in _STREAMING_LOADERS)


def wanted_models(settings: Settings, facts: Facts) -> list[Wanted]:
    flags = settings.flags
    load_format = str(flags.get("load_format") or "auto").lower()
    revision, overrides = flags.get("revision"), flags.get("hf_overrides")
    ignored = flags.get("ignore_patterns") or ()
    on_hub = not os.path.isdir(settings.model) and "://" not in settings.model
    custom = flags.get("config_format") not in (None, "auto", "hf", "mistral")
    common = Needs(
        tokenizer=False,
        processor=False,
        load_format=load_format,
        weights=load_format not in _WEIGHTS_ELSEWHERE,
        trust_remote_code=bool(flags.get("trust_remote_code")),
        code_revision=flags.get("code_revision"),
        architectures=frozenset() if flags.get("model_class_overrides") else facts.architectures,
        model_types=facts.model_types,
    )

    # The model's revision is its tokenizer's too, but means nothing in another repo.
    tokenizer = flags.get("tokenizer") or settings.model
    same_repo = tokenizer == settings.model or (
        on_hub and tokenizer.lower() == settings.model.lower()
    )
    tokenizer_revision = flags.get("tokenizer_revision") or (revision if same_repo else None)
    separate = not same_repo or (on_hub and (tokenizer_revision or "main") != (revision or "main"))
    tokenizes = not flags.get("skip_tokenizer_init")
    limits = flags.get("limit_mm_per_prompt")
    text_only = flags.get("language_model_only") or (limits and not any(limits.values()))
    model = replace(
        common,
        config=not flags.get("hf_config_path") and not custom,
        tokenizer=tokenizes and not separate,
        weights=common.weights and not flags.get("model_weights"),
        processor=tokenizes and not text_only,
        ignore_patterns=(ignored,) if isinstance(ignored, str) else tuple(ignored),
        quantization=flags.get("quantization"),
        hf_overrides=overrides if isinstance(overrides, dict) else {},
        transformers_backend=flags.get("model_impl") == "transformers",
        code_repo=settings.model if on_hub and common.code_revision else None,
    )
    wanted = [Wanted("model", settings.model, revision, model, settings.model_origin)]
    if separate and tokenizes:
        needs = replace(common, role="tokenizer", config=False, weights=False, tokenizer=True)
        wanted.append(Wanted("tokenizer", tokenizer, tokenizer_revision, needs))
    if config := flags.get("hf_config_path"):
        wanted.append(
            Wanted("hf_config_path", config, None, replace(common, role="config", weights=False))
        )
    for index, adapter in enumerate(flags.get("lora_modules") or ()):
        wanted.append(Wanted(f"lora:{index}", adapter["path"], None, Needs("adapter")))
    speculation = flags.get("speculative_config") or {}
    draft = speculation.get("model")
    if draft and draft not in _WITHOUT_DRAFT and speculation.get("method") not in _WITHOUT_DRAFT:
        needs = replace(common, role="draft", code_revision=speculation.get("code_revision"))
        draft_revision = speculation.get("revision") or (
            revision if draft == settings.model else None
        )
        wanted.append(Wanted("draft", draft, draft_revision, needs))
    return [
        w for w in wanted if w.needs.role == "adapter" or not _left_to_vllm(w.name, load_format)
    ]


def fetch_models(
    store: Store, wanted: list[Wanted], on_download: Callable[[], None] = lambda: None
) -> dict[str, Prepared]:
    prepared, errors = {}, []
    for item in wanted:
        try:
            prepared[item.key] = store.prepare(
                item.reference(), item.needs, item.origin_reference()
            )
        except WorkerError as error:
            errors.append(error)
    if errors:
        # A fault of the deployment outlasts a retry, so it decides what happens next.
        errors.sort(key=lambda error: error.blame is not Blame.DEPLOYMENT)
        message = "\n".join(dict.fromkeys(error.message for error in errors))
        hint = " ".join(dict.fromkeys(error.hint for error in errors))
        raise WorkerError(errors[0].code, message, hint, errors[0].blame) from errors[0]
    if any(item.plan.missing for item in prepared.values()):
        on_download()
    for ready in prepared.values():
        store.complete(ready)
    return prepared


def resolve_models(
    settings: Settings, facts: Facts, on_download: Callable[[], None] = lambda: None
) -> Models:
    """Blocks until all is on disk. `on_download` is called once, before any bulk download."""
    store = open_store(settings)
    prepared = fetch_models(store, wanted_models(settings, facts), on_download)
    resolved = {key: store.present(item) for key, item in prepared.items()}
    described = resolved.get("hf_config_path") or resolved.get("model")
    config = described.config if described else {}
    identities = [settings.model if "model" not in resolved else ""]
    identities += [f"{key}={item.identity}" for key, item in resolved.items()]
    return Models(
        flags=_engine_flags(settings, resolved),
        config=config,
        weight_files=[path for item in resolved.values() for path in item.weight_files],
        identity=hashlib.sha256("\n".join(identities).encode()).hexdigest()[:32],
        has_chat_template=_can_chat(settings, config, resolved),
        report={
            "commit": resolved["model"].report["commit"] if "model" in resolved else None,
            "models": [item.report for item in resolved.values()],
        },
    )


def _engine_flags(settings: Settings, resolved: dict[str, Resolved]) -> dict[str, Any]:
    paths = {key: str(item.path) for key, item in resolved.items()}
    flags: dict[str, Any] = {"model": settings.model}
    if "model" in paths:
        flags |= dict.fromkeys(("revision", "code_revision", "download_dir"))
        tokenizer = settings.flags.get("tokenizer")
        if not tokenizer or not _left_to_vllm(tokenizer, str(settings.flags.get("load_format"))):
            flags |= dict.fromkeys(("tokenizer", "tokenizer_revision"))
    flags |= {key: paths[key] for key in ("model", "tokenizer", "hf_config_path") if key in paths}
    if adapters := settings.flags.get("lora_modules"):
        flags["lora_modules"] = [
            {**adapter, "path": paths[f"lora:{index}"]} for index, adapter in enumerate(adapters)
        ]
    if "draft" in paths:
        given = settings.flags["speculative_config"].items()
        kept = {key: value for key, value in given if key not in ("revision", "code_revision")}
        flags["speculative_config"] = {**kept, "model": paths["draft"]}
    return flags


def _can_chat(settings: Settings, config: dict[str, Any], resolved: dict[str, Resolved]) -> bool:
    tokenizer = resolved.get("tokenizer") or resolved.get("model")
    return bool(
        tokenizer is None
        or tokenizer.has_chat_template
        or settings.flags.get("chat_template")
        or settings.flags.get("tokenizer_mode") not in (None, "auto", "hf", "slow")
        or is_multimodal(config)  # vLLM ships templates for several of these
        or "speculators_config" in config
        or any(name in str(config.get("architectures")) for name in _CHAT_WITHOUT_TEMPLATE)
    )


def warn_if_moved(models: Models, settings: Settings) -> None:
    """Blocks on the network, and never raises."""
    for entry in models.report["models"]:
        name, revision, commit = entry["name"], entry["revision"], entry["commit"]
        if not entry["from_cache"] or COMMIT.fullmatch(revision) or not COMMIT.fullmatch(commit):
            continue
        try:
            remote = parse_reference(name, revision)
            assert not isinstance(remote, Folder)
            latest = open_source(remote, access_for(settings)).list(revision).commit
        except Exception as error:
            logger.debug("Could not ask whether %s has moved: %s", name, error)
            continue
        if latest != commit:
            logger.warning(
                "%s has moved: %s is now %s, and the cached %s is being served."
                " Set MODEL_REFRESH=true to follow it at start.",
                *(name, revision, latest[:12], commit[:12]),
            )
