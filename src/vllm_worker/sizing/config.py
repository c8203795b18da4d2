"""Reads values from a model's config.json, whose keys differ between model families."""

from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]
Flags = Mapping[str, Any]

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")


def section(config: Config, *names: str) -> Config:
    """Returns the first of the named values that is a JSON object, or {}."""
    return next((config[name] for name in names if isinstance(config.get(name), Mapping)), {})


def text_model(config: Config) -> Config:
    """Returns the language model's part of the config, which may be the whole config."""
    return section(section(config, "thinker_config") or config, *_TEXT_SECTIONS) or config


def quantization(config: Config) -> Config:
    names = ("quantization_config", "compression_config")
    return section(config, *names) or section(text_model(config), *names)


def with_quant_file(config: Config, quant_file: Config) -> Config:
    """NVIDIA's ModelOpt may describe its quantisation only in hf_quant_config.json."""
    declared = section(quant_file, "quantization")
    if quantization(config) or not declared:
        return config
    stored = {"quant_method": "modelopt", **declared}
    if section(quant_file, "producer").get("name") != "modelopt":
        stored.pop("kv_cache_quant_algo", None)  # vLLM then keeps the cache in 16 bits
    return {**config, "quantization_config": stored}


def stored_dtype(config: Config) -> str | None:
    parts = (config, text_model(config))
    names = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return next((name for name in names if isinstance(name, str)), None)


def count(config: Config, *keys: str) -> int:
    """Returns the first of the named values that is an integer.

    Returns 0 if there is none. Every size divides 0, so an unknown count rules nothing out.
    """
    return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)


def expert_count(config: Config) -> int:
    return count(text_model(config), "num_experts", "num_local_experts", "n_routed_experts")
