"""Has every process of vLLM load the tokenizer that keeps a text as it is."""

from typing import Any

from vllm_worker.engine.patches.import_hooks import patch_module
from vllm_worker.engine.prompts.tokenizer_checks import truest_tokenizer


class _CheckedAutoTokenizer:
    @staticmethod
    def from_pretrained(*args: Any, **options: Any) -> Any:
        from transformers import AutoTokenizer, TokenizersBackend

        labelled = AutoTokenizer.from_pretrained(*args, **options)
        plain = {k: v for k, v in options.items() if k not in ("config", "mistral_format")}
        return truest_tokenizer(labelled, lambda: TokenizersBackend.from_pretrained(*args, **plain))


def install() -> None:
    patch_module("vllm.tokenizers.hf", _patch)


def _patch(module: Any) -> None:
    if not hasattr(module, "AutoTokenizer"):
        raise ImportError("vllm.tokenizers.hf no longer loads tokenizers with AutoTokenizer")
    module.AutoTokenizer = _CheckedAutoTokenizer
