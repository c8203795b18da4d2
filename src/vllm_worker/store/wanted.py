"""Lists the models, tokenizers, adapters and draft models that vLLM's flags name."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.needs import Needs
from vllm_worker.store.reference import Folder, HubRepo, Reference, Remote, parse_reference
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName

logger = logging.getLogger(__name__)

_STREAMING_LOADERS = ("runai_streamer", "runai_streamer_sharded", "tensorizer")
_WEIGHTS_ELSEWHERE = ("dummy", "ipc_cache")
# These methods of speculative decoding have no draft model. Their "model" names the method or a
# class.
_WITHOUT_DRAFT = (
    "ngram",
    "ngram_gpu",
    "[ngram]",
    "suffix",
    "extract_hidden_states",
    "custom_class",
)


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
        """Returns MODEL_ORIGIN as a reference, and warns if it or the revision is not used."""
        if not self.origin:
            if self.revision not in (None, "main") and not isinstance(self.reference(), HubRepo):
                logger.warning(
                    "The revision %s is not used: %s has none.", self.revision, self.name
                )
            return None
        if not isinstance(self.reference(), Folder):
            logger.warning("MODEL_ORIGIN is not used: it only completes a model that is a folder.")
            return None
        origin = parse_reference(self.origin, self.revision)
        if isinstance(origin, Folder):
            message = f"MODEL_ORIGIN is the folder {origin}."
            hint = "Set it to a Hub id, or to an s3:// or tos:// URI."
            raise WorkerError(Code.MODEL_NAME_INVALID, message, hint, Blame.DEPLOYMENT)
        return origin


def left_to_vllm(name: str, load_format: str, modelscope: bool) -> bool:
    """Whether vLLM reads this model itself, from ModelScope or by streaming it from a bucket."""
    scheme = name.partition("://")[0].lower() if "://" in name else None
    if scheme is None:
        return modelscope and not os.path.isdir(name)
    return scheme in ("gs", "az") or (scheme == "s3" and load_format in _STREAMING_LOADERS)


def wanted_models(
    name: str, origin: str | None, flags: Mapping[str, Any], facts: Facts, modelscope: bool
) -> list[Wanted]:
    load_format = str(flags.get(FlagName.LOAD_FORMAT) or "auto").lower()
    revision, overrides = flags.get(FlagName.REVISION), flags.get(FlagName.HF_OVERRIDES)
    ignored = flags.get(FlagName.IGNORE_PATTERNS) or ()
    on_hub = not os.path.isdir(name) and "://" not in name
    custom = flags.get(FlagName.CONFIG_FORMAT) not in (None, "auto", "hf", "mistral")
    has_own_classes = bool(flags.get(FlagName.MODEL_CLASS_OVERRIDES))
    common = Needs(
        tokenizer=False,
        processor=False,
        load_format=load_format,
        weights=load_format not in _WEIGHTS_ELSEWHERE,
        trust_remote_code=bool(flags.get(FlagName.TRUST_REMOTE_CODE)),
        code_revision=flags.get(FlagName.CODE_REVISION),
        architectures=frozenset() if has_own_classes else facts.architectures,
        model_types=facts.model_types,
    )

    # The model's revision also applies to its tokenizer, unless that comes from another repo.
    tokenizer = flags.get(FlagName.TOKENIZER) or name
    same_repo = tokenizer == name or (on_hub and tokenizer.lower() == name.lower())
    tokenizer_revision = flags.get(FlagName.TOKENIZER_REVISION) or (revision if same_repo else None)
    separate = not same_repo or (on_hub and (tokenizer_revision or "main") != (revision or "main"))
    tokenizes = not flags.get(FlagName.SKIP_TOKENIZER_INIT)
    limits = flags.get(FlagName.LIMIT_MM_PER_PROMPT)
    text_only = flags.get(FlagName.LANGUAGE_MODEL_ONLY) or (limits and not any(limits.values()))
    model = replace(
        common,
        config=not flags.get(FlagName.HF_CONFIG_PATH) and not custom,
        tokenizer=tokenizes and not separate,
        weights=common.weights and not flags.get("model_weights"),
        processor=tokenizes and not text_only,
        ignore_patterns=(ignored,) if isinstance(ignored, str) else tuple(ignored),
        quantization=flags.get(FlagName.QUANTIZATION),
        hf_overrides=overrides if isinstance(overrides, dict) else {},
        transformers_backend=flags.get(FlagName.MODEL_IMPL) == "transformers",
        code_repo=name if on_hub and common.code_revision else None,
    )
    wanted = [Wanted("model", name, revision, model, origin)]
    if separate and tokenizes:
        needs = replace(common, role="tokenizer", config=False, weights=False, tokenizer=True)
        wanted.append(Wanted("tokenizer", tokenizer, tokenizer_revision, needs))
    config = flags.get(FlagName.HF_CONFIG_PATH)
    if config:
        wanted.append(
            Wanted("hf_config_path", config, None, replace(common, role="config", weights=False))
        )
    for index, adapter in enumerate(flags.get(FlagName.LORA_MODULES) or ()):
        wanted.append(Wanted(f"lora:{index}", adapter["path"], None, Needs("adapter")))
    speculation = flags.get(FlagName.SPECULATIVE_CONFIG) or {}
    draft, draft_revision = speculation.get("model"), speculation.get("revision")
    is_method = draft in _WITHOUT_DRAFT or speculation.get("method") in _WITHOUT_DRAFT
    # A model with multi-token prediction (MTP) layers names itself as the draft model.
    if draft and not is_method and (draft != name or draft_revision):
        needs = replace(common, role="draft", code_revision=speculation.get("code_revision"))
        wanted.append(Wanted("draft", draft, draft_revision, needs))
    return [
        w
        for w in wanted
        if w.needs.role == "adapter" or not left_to_vllm(w.name, load_format, modelscope)
    ]
