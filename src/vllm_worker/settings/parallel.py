"""How many GPUs a model can be split across."""

from collections.abc import Mapping
from typing import Any

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_KV_HEAD_KEYS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads")


def default_tensor_parallel(gpu_count: int, model_config: Mapping[str, Any]) -> int:
    """The most GPUs that share the heads evenly; all of them if the config does not say."""
    sections = [model_config.get(name) for name in _TEXT_SECTIONS]
    config = next((section for section in sections if isinstance(section, Mapping)), model_config)
    heads, kv_heads = _count(config, _HEAD_KEYS), _count(config, _KV_HEAD_KEYS)
    for size in range(gpu_count, 1, -1):
        # Key-value heads are split when there are enough, and copied when there are not.
        if heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0):
            return size
    return 1


def _count(config: Mapping[str, Any], keys: tuple[str, ...]) -> int:
    """0 if unknown, which every size divides."""
    return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)
