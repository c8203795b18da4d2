"""Refuses a tokenizer that cannot be the model's, before any weights are loaded."""

from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config

from vllm_worker.engine.prompts.tokenizer_checks import check_tokenizer


def check_tokenizer_of(model: Any) -> None:
    """`model` is vLLM's ModelConfig. vLLM keeps the tokenizer, which it would load next."""
    tokenizer = cached_tokenizer_from_config(model)
    if tokenizer is not None:
        # Such a model's config may count the tokens of only one of its parts.
        embeddings = 0 if model.is_multimodal_model else model.get_vocab_size()
        check_tokenizer(tokenizer, embeddings, generates=model.runner_type == "generate")
