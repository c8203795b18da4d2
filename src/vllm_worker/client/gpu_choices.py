"""The GPUs that can run a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_worker.client.model_profile import ModelProfile
from vllm_worker.client.pools import Pool, Prices
from vllm_worker.codes import Code
from vllm_worker.engine.defaults import sequences_for
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.sizing import default_tensor_parallel
from vllm_worker.sizing.bounds import longest_context
from vllm_worker.sizing.capacity import capacity
from vllm_worker.sizing.config import Flags, text_model
from vllm_worker.sizing.gpu_needs import gpu_need
from vllm_worker.sizing.layer_kinds import with_defaults
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName

USUAL_JOB_TOKENS = 4096
_UNKNOWN_CONTEXT = 2048  # vLLM's choice when the config has none
# vLLM 0.36 has no default share. It takes this much, or more if it measures that there is room.
_USUAL_MEMORY_SHARE = 0.92
_GPU_COUNTS = (1, 2, 4, 8)
# Fewer GPUs may cost this much more. Several cards on PCIe are slower, and fail in more ways.
_MOST_FOR_FEWER_GPUS = 1.25


@dataclass(frozen=True)
class GpuChoice:
    pool: str
    count: int
    gpu_gb: int
    max_context: int
    jobs: int | None  # how many of `job_tokens` fit at once; None if the cache sets no limit
    usd_per_hour: float


def context_of(model: ModelProfile) -> int:
    own = longest_context(with_defaults(text_model(model.config))) or _UNKNOWN_CONTEXT
    return int(model.settings.flags.get(FlagName.MAX_MODEL_LEN) or own)


def job_tokens(model: ModelProfile) -> int:
    """The least context that a choice must hold."""
    is_asked_for = FlagName.MAX_MODEL_LEN in model.settings.flags
    return context_of(model) if is_asked_for else min(context_of(model), USUAL_JOB_TOKENS)


def choices_for(
    model: ModelProfile, prices: Prices, facts: Facts, count: int | None = None
) -> list[GpuChoice]:
    share = facts.flags[FlagName.GPU_MEMORY_UTILIZATION]
    flags = {
        share.name: share.default or _USUAL_MEMORY_SHARE,
        FlagName.MAX_NUM_SEQS: 1024,
        **sequences_for(model.settings.max_concurrency, model.settings.flags),
        **model.settings.flags,
        **model.lora_flags,
    }
    need = gpu_need(model.config, flags)
    pools = [pool for pool in prices.pools if need is None or need.is_met_by(pool.capability)]
    found = [choice for pool in pools for choice in _in_pool(model, pool, flags, count)]
    return sorted(found, key=lambda choice: (choice.usd_per_hour, choice.count))


def preferred(choices: Sequence[GpuChoice]) -> GpuChoice:
    most = _MOST_FOR_FEWER_GPUS * min(choice.usd_per_hour for choice in choices)
    affordable = (choice for choice in choices if choice.usd_per_hour <= most)
    return min(affordable, key=lambda choice: (choice.count, choice.usd_per_hour))


def _in_pool(
    model: ModelProfile, pool: Pool, flags: Flags, only: int | None
) -> Iterator[GpuChoice]:
    """From the fewest GPUs that fit to the fewest that hold the whole context, or `only` GPUs."""
    stages, context = flags.get(FlagName.PIPELINE_PARALLEL_SIZE, 1), context_of(model)
    replicas = flags.get(FlagName.DATA_PARALLEL_SIZE, 1)
    sizes = [size for size in _GPU_COUNTS if default_tensor_parallel(size, model.config) == size]
    if only:  # a worker leaves those idle that the model cannot be split over
        sizes = [default_tensor_parallel(max(1, only // stages // replicas), model.config)]
    if flags.get(FlagName.TENSOR_PARALLEL_SIZE):
        sizes = [flags[FlagName.TENSOR_PARALLEL_SIZE]]
    for size in sizes:
        room = capacity(model.weights_bytes, model.config, flags, pool.bytes, size)
        longest, count = room.longest_context(context), size * stages * replicas
        if longest >= job_tokens(model) and count <= (only or count):
            count = only or count
            price = round(pool.usd_per_hour * count, 2)
            yield GpuChoice(
                pool.name, count, pool.gb, longest, room.jobs_of(job_tokens(model)), price
            )
        if longest == context:
            return


def nothing_fits(model: ModelProfile, where: str = "any pool, with up to 8 GPUs") -> WorkerError:
    message = (
        f"{model.weights_bytes / 1e9:.1f} GB of weights and {job_tokens(model):,} tokens of "
        f"context do not fit {where}."
    )
    hint = "Use a quantised release, QUANTIZATION=fp8, KV_CACHE_DTYPE=fp8 or a lower MAX_MODEL_LEN."
    need = gpu_need(model.config, model.settings.flags)
    if need:
        message = f"{message.removesuffix('.')}, or those GPUs are of the wrong kind. {need}"
    return WorkerError(Code.MODEL_TOO_LARGE, message, hint, Blame.DEPLOYMENT)
