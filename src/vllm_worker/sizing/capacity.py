"""Estimates the GPU memory left for the KV cache, and from that the context and jobs that fit.

The overheads are fitted to the measurements of llm-d's capacity planner; see docs/performance.md.
"""

import bisect
from dataclasses import dataclass

from vllm_worker.sizing.adapters import reserved_for_adapters
from vllm_worker.sizing.config import Config, Flags, count, text_model
from vllm_worker.sizing.kv_cache import KvCache, kv_cache
from vllm_worker.sizing.layer_kinds import with_defaults
from vllm_worker.sizing.weights import bytes_a_number
from vllm_worker.vllm_facts.flag_names import FlagName

GIB = 2**30
_SAMPLER_BYTES_A_LOGIT, _SAMPLER_BYTES = 14.5, 0.12 * GIB
_OUTSIDE_TORCH_BYTES, _WITH_NCCL_BYTES = 0.25 * GIB, 2.1 * GIB
_GRAPH_BYTES = 0.6 * GIB
_ENCODER_BYTES = 1.0 * GIB  # a guess: it depends on the largest picture that the model takes
_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class Capacity:
    cache: KvCache
    cache_bytes: int  # on each GPU; below 0 if even the weights do not fit
    batch_tokens: int

    def longest_context(self, most: int) -> int:
        """Returns the longest context, up to `most` tokens, that fits in the cache."""

        def needs(tokens: int) -> int:
            return self.cache.bytes_for(tokens, in_flight=2 * self.batch_tokens)

        fits = bisect.bisect_right(range(1, most + 1), self.cache_bytes, key=needs)
        return most if fits == most else fits - fits % _BLOCK_TOKENS

    def jobs_of(self, tokens: int) -> int | None:
        """Returns how many sequences of this length fit at once. None if the model has no cache."""
        each = self.cache.bytes_for(tokens)
        return max(0, self.cache_bytes // each) if each else None


def capacity(
    weight_bytes: int, config: Config, flags: Flags, gpu_bytes: float, tensor_parallel: int
) -> Capacity:
    """`flags` must have GPU_MEMORY_UTILIZATION and MAX_NUM_SEQS."""
    stages = flags.get(FlagName.PIPELINE_PARALLEL_SIZE, 1)
    usual_tokens = 16384 if gpu_bytes >= 160 * GIB else 8192 if gpu_bytes >= 70 * GIB else 2048
    batch_tokens = flags.get(FlagName.MAX_NUM_BATCHED_TOKENS, usual_tokens)
    weight_bytes += reserved_for_adapters(config, flags)
    weights = weight_bytes / tensor_parallel / stages - flags.get(FlagName.CPU_OFFLOAD_GB, 0) * GIB
    taken = max(0, weights) + activation_bytes(config, flags, batch_tokens)
    taken += _WITH_NCCL_BYTES if tensor_parallel > 1 else _OUTSIDE_TORCH_BYTES
    taken += 0 if flags.get(FlagName.ENFORCE_EAGER) else _GRAPH_BYTES
    if "vision_config" in config and not flags.get(FlagName.LANGUAGE_MODEL_ONLY):
        taken += _ENCODER_BYTES
    left = gpu_bytes * flags[FlagName.GPU_MEMORY_UTILIZATION] - taken
    fixed = flags.get(FlagName.KV_CACHE_MEMORY_BYTES)
    if fixed:
        left = fixed if taken + fixed <= gpu_bytes else -1
    return Capacity(kv_cache(config, flags, tensor_parallel), int(left) * stages, batch_tokens)


def activation_bytes(config: Config, flags: Flags, batch_tokens: int) -> float:
    """Estimates peak activation memory: the larger of sampling and a forward pass.

    The workspace of a mixture of experts is added to that, because it stays allocated.
    """
    text, number = with_defaults(text_model(config)), bytes_a_number(flags)
    width = count(text, "hidden_size", "n_embd", "d_model")
    logits = flags[FlagName.MAX_NUM_SEQS] * count(text, "vocab_size")
    sampling = logits * _SAMPLER_BYTES_A_LOGIT + _SAMPLER_BYTES
    forward = (
        batch_tokens * number * (3 * (count(text, "intermediate_size") or 4 * width) + 4 * width)
    )
    experts = batch_tokens * number * 2 * width * count(text, "num_experts_per_tok")
    return float(max(sampling, forward) + experts)
