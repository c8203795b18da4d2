"""Estimates how much GPU memory a model's weights take once vLLM has loaded them."""

import math
import re
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_worker.sizing.config import (
    Config,
    Flags,
    count,
    expert_count,
    quantization,
    stored_dtype,
    text_model,
)
from vllm_worker.vllm_facts.flag_names import FlagName

Header = Mapping[str, Any]  # of a safetensors file

_FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
_MXFP4_BYTES = 17 / 32  # 32 numbers of four bits share a scale of one byte
_LAYER = re.compile(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.")
_NEVER_QUANTISED = re.compile(r"embed|lm_head|wte|wpe|vision|visual|audio|\.gate\.|router")
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|inv_freq$")
_ENCODERS = re.compile(r"vision|visual|audio_tower|multi_modal_projector")


@dataclass(frozen=True)
class Weights:
    sizes: Mapping[str, int]  # by file
    # Returns the headers that can be read. Calling it may send requests to the source.
    headers: Callable[[], Mapping[str, Header]]

    @property
    def size(self) -> int:
        return sum(self.sizes.values())


def loaded_bytes(weights: Weights, config: Config, flags: Flags) -> int:
    """Estimates the loaded size from the safetensors headers.

    A file with no header is assumed to be like the others. With no headers, the config is used.
    """
    sizes = {name: _bytes_of(header, config, flags) for name, header in weights.headers().items()}
    measured = {name: size for name, size in sizes.items() if size is not None}
    ratios = [size / weights.sizes[name] for name, size in measured.items()]
    usual = statistics.median(ratios) if ratios else growth(config, flags, declared_share(config))
    return round(sum(measured.get(name, size * usual) for name, size in weights.sizes.items()))


def expert_padding_bytes(config: Config) -> int:
    """Returns the most that vLLM adds when it pads MXFP4 experts to the tiles of its kernels."""
    if quantization(config).get("quant_method") != "mxfp4":
        return 0
    text = text_model(config)
    width = count(text, "hidden_size")
    inner = count(text, "moe_intermediate_size", "intermediate_size")
    padded = math.ceil(width / 256) * 256 * math.ceil(inner / 128) * 128
    matrices = 3 * expert_count(config) * count(text, "num_hidden_layers")
    return round(matrices * (padded - width * inner) * _MXFP4_BYTES)


def declared_share(config: Config) -> float:
    """Returns the share of the weights that are 32-bit floats according to the config: 0 or 1."""
    return 0.0 if stored_dtype(config) in ("bfloat16", "float16") else 1.0


def growth(config: Config, flags: Flags, float32_share: float) -> float:
    """Returns the bytes in GPU memory for each byte on disk."""
    if quantization(config):  # QUANTIZATION_CONFIG may reduce 8 bits to 4
        return 0.5 if flags.get(FlagName.QUANTIZATION_CONFIG) else 1
    return (float32_share / 4 + (1 - float32_share) / 2) * bytes_a_parameter(flags)


def bytes_a_number(flags: Flags) -> int:
    """On a GPU, vLLM computes in 16 bits unless DTYPE says otherwise."""
    return 4 if flags.get(FlagName.DTYPE) in ("float", "float32") else 2


def bytes_a_parameter(flags: Flags) -> float:
    method = flags.get(FlagName.QUANTIZATION) or ""
    if flags.get(FlagName.QUANTIZATION_CONFIG) or flags.get(FlagName.LOAD_FORMAT) == "bitsandbytes":
        return 0.5
    if method:
        return 1 if re.search(r"(fp|int)8", method) else 0.5
    return bytes_a_number(flags)


def _bytes_of(header: Header, config: Config, flags: Flags) -> float | None:
    is_stored_quantised, total = bool(quantization(config)), 0.0
    try:
        for name, tensor in header.items():
            if name == "__metadata__" or _is_skipped(name, config, flags):
                continue
            start, end = tensor["data_offsets"]
            if is_stored_quantised:
                total += (end - start) * growth(config, flags, 0)
                continue
            stored = _FLOAT_BYTES.get(tensor["dtype"])
            if not stored:
                total += end - start
            elif len(tensor["shape"]) < 2 or _NEVER_QUANTISED.search(name):
                total += (end - start) / stored * bytes_a_number(flags)
            else:
                total += (end - start) / stored * bytes_a_parameter(flags)
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
    return total


def _is_skipped(name: str, config: Config, flags: Flags) -> bool:
    text = text_model(config)
    if _BUFFERS.search(name):
        return True
    if name.endswith("lm_head.weight"):
        return bool(text.get("tie_word_embeddings", config.get("tie_word_embeddings")))
    if flags.get(FlagName.LANGUAGE_MODEL_ONLY) and _ENCODERS.search(name):
        return True
    layer, depth = _LAYER.match(name), count(text, "num_hidden_layers")
    predicts_ahead = name.startswith(("mtp.", "model.mtp")) or bool(
        layer and 0 < depth <= int(layer[1])
    )
    return predicts_ahead and not flags.get(FlagName.SPECULATIVE_CONFIG)
