"""Defaults that depend on the device, for flags that the owner left unset."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from vllm_worker.engine.patches.spare_places import SPARE_PLACES
from vllm_worker.vllm_facts.flag_names import FlagName

logger = logging.getLogger(__name__)

_CPU_BLOCK_MULTIPLE = 32
_CPU_KV_CACHE_BYTES = 2 * 2**30
# vLLM's word for "the model's full context, or as much of it as fits in memory".
FIT_CONTEXT = -1
_LEAST_SPARE_SEQUENCES, _MOST_SPARE_SEQUENCES = 32, 64
_MOST_SEQUENCES = 1024  # vLLM's own default on the largest GPUs
_MOST_EVENLY_SPACED = 256  # up to here, vLLM captures a graph for every eighth size
_MEDIA_CACHE_GB = 4  # vLLM's own default, whatever memory there is
_MEDIA_CACHE_SHARE = 1 / 16
_SHAPE_GRAPHS = {
    FlagName.MAX_NUM_SEQS,
    FlagName.MAX_NUM_BATCHED_TOKENS,
    FlagName.COMPILATION_CONFIG,
    FlagName.CUDAGRAPH_CAPTURE_SIZES,
    FlagName.MAX_CUDAGRAPH_CAPTURE_SIZE,
    FlagName.OPTIMIZATION_LEVEL,
    FlagName.PERFORMANCE_MODE,
    FlagName.SPECULATIVE_CONFIG,
}


def is_eager_on_cpu(flags: Mapping[str, object]) -> bool:
    """Compiling takes minutes on a CPU, and its result cannot be loaded again."""
    return bool(flags.get(FlagName.ENFORCE_EAGER, FlagName.COMPILATION_CONFIG not in flags))


def with_defaults(
    flags: Mapping[str, Any], *, on_cpu: bool, cpu_cache_is_set: bool = False
) -> dict[str, Any]:
    defaults: dict[str, Any] = {FlagName.MAX_MODEL_LEN: FIT_CONTEXT}
    defaults[FlagName.SCHEDULING_POLICY] = "priority"  # the fair queue works through priorities
    if on_cpu:
        defaults[FlagName.ENFORCE_EAGER] = is_eager_on_cpu(flags)
        if FlagName.GPU_MEMORY_UTILIZATION not in flags and not cpu_cache_is_set:
            defaults[FlagName.KV_CACHE_MEMORY_BYTES] = _CPU_KV_CACHE_BYTES
        # worker-vllm's form in RunPod's console fills in a block size of 16.
        if flags.get(FlagName.BLOCK_SIZE, 0) % _CPU_BLOCK_MULTIPLE:
            logger.warning("BLOCK_SIZE is not used: a CPU needs a multiple of 32")
            flags = {name: value for name, value in flags.items() if name != FlagName.BLOCK_SIZE}
    return {**defaults, **flags}


def media_cache_for(memory_bytes: int) -> dict[str, float]:
    """A long batch of pictures fills vLLM's cache of processed media, so that must fit."""
    gigabytes = round(memory_bytes * _MEDIA_CACHE_SHARE / 2**30, 2)
    return {FlagName.MM_PROCESSOR_CACHE_GB: gigabytes} if gigabytes < _MEDIA_CACHE_GB else {}


def sequences_for(jobs: int, flags: Mapping[str, Any]) -> dict[str, int]:
    """One sequence for each job, and some more for jobs with `n` or several prompts.

    vLLM's default of 256 or 1,024 sequences means more CUDA graphs to capture at every start. In
    hybrid models, each sequence also takes a block of the cache.
    """
    # Nodes must agree on the value, and one that only follows the head has no jobs.
    if flags.get(FlagName.NNODES, 1) > 1 or flags.get(FlagName.PERFORMANCE_MODE) == "throughput":
        return {}
    wanted = jobs + min(max(jobs, _LEAST_SPARE_SEQUENCES), _MOST_SPARE_SEQUENCES)
    most = min(flags.get(FlagName.MAX_NUM_BATCHED_TOKENS, _MOST_SEQUENCES), _MOST_SEQUENCES)
    return {FlagName.MAX_NUM_SEQS: min(8 * math.ceil(wanted / 8) + SPARE_PLACES, most)}


def graphs_for(flags: Mapping[str, Any], chosen: Mapping[str, object]) -> dict[str, list[int]]:
    """Every size of CUDA graph that decoding uses, and one above for short prompts."""
    if (
        FlagName.MAX_NUM_SEQS not in flags
        or flags.get(FlagName.ENFORCE_EAGER)
        or chosen.keys() & _SHAPE_GRAPHS
    ):
        return {}
    most = flags[FlagName.MAX_NUM_SEQS]
    if 2 * most > _MOST_EVENLY_SPACED:
        return {}
    sizes = {*(size for size in (1, 2, 4) if size < most), *range(8, most, 8), most, 2 * most}
    return {FlagName.CUDAGRAPH_CAPTURE_SIZES: sorted(sizes)}


def cpu_dtype(cpu_info: str, model_config: Mapping[str, object]) -> str:
    """Without native instructions, 16-bit arithmetic is emulated and slow."""
    native_bfloat16 = {"avx512_bf16", "amx_bf16", "bf16"} & set(cpu_info.split())
    if "quantization_config" in model_config:
        return "bfloat16"  # the only type that vLLM's quantised CPU kernels all take
    stored = model_config.get("dtype") or model_config.get("torch_dtype")
    return "bfloat16" if native_bfloat16 and stored == "bfloat16" else "float32"
