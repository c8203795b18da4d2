"""Makes every process of vLLM load a tokenizer that keeps a text as it is.

The class that tokenizer_config.json names may be wrong for the model, and then garbles prompts.
"""

import functools

from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.prompts.tokenizer_checks import truest_tokenizer


class _CheckedAutoTokenizer:
    @staticmethod
    def from_pretrained(*args: object, **options: object) -> object:
        from transformers import AutoTokenizer, TokenizersBackend

        labelled = AutoTokenizer.from_pretrained(*args, **options)
        plain = {k: v for k, v in options.items() if k not in ("config", "mistral_format")}
        return truest_tokenizer(labelled, lambda: TokenizersBackend.from_pretrained(*args, **plain))


@functools.cache
def install() -> None:
    replace("tokenizer_label", {"AutoTokenizer": lambda _: _CheckedAutoTokenizer}, at_import=True)
