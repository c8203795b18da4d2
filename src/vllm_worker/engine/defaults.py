"""Defaults that depend on the device, for flags that the owner left unset."""

import logging
import os
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger(__name__)

_CPU_BLOCK_MULTIPLE = 32
_CPU_KV_CACHE_BYTES = 2 * 2**30
# vLLM's word for "the model's full context, or as much of it as fits in memory".
FIT_CONTEXT = -1
_SAVINGS = (("max_num_seqs", 32), ("enforce_eager", True))


def is_eager_on_cpu(flags: Mapping[str, Any]) -> bool:
    """Compiling takes minutes on a CPU, and its result cannot be loaded again."""
    return bool(flags.get("enforce_eager", "compilation_config" not in flags))


def with_defaults(flags: Mapping[str, Any], *, on_cpu: bool) -> dict[str, Any]:
    defaults: dict[str, Any] = {"max_model_len": FIT_CONTEXT}
    if on_cpu:
        defaults["enforce_eager"] = is_eager_on_cpu(flags)
        if "gpu_memory_utilization" not in flags and not os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            defaults["kv_cache_memory_bytes"] = _CPU_KV_CACHE_BYTES
        if flags.get("block_size", 0) % _CPU_BLOCK_MULTIPLE:  # as worker-vllm's console sends
            logger.warning("BLOCK_SIZE is not used: a CPU needs a multiple of 32")
            flags = {name: value for name, value in flags.items() if name != "block_size"}
    return {**defaults, **flags}


def memory_savings(flags: Mapping[str, Any], failures: int) -> dict[str, Any]:
    """What to give up after so many starts ran out of memory. The owner's flags stand."""
    return {name: value for name, value in _SAVINGS[:failures] if name not in flags}


def cpu_dtype(cpu_info: str, model_config: Mapping[str, Any]) -> str:
    """Without native instructions, 16-bit arithmetic is emulated and slow."""
    native_bfloat16 = {"avx512_bf16", "amx_bf16", "bf16"} & set(cpu_info.split())
    if "quantization_config" in model_config:
        return "bfloat16"  # the only type that vLLM's quantised CPU kernels all take
    stored = model_config.get("dtype") or model_config.get("torch_dtype")
    return "bfloat16" if native_bfloat16 and stored == "bfloat16" else "float32"
