"""The GPUs that a model fits, cheapest first, and what else its endpoint needs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_worker.client.model import Model
from vllm_worker.client.pools import Pool, Prices
from vllm_worker.codes import Code
from vllm_worker.engine.defaults import sequences_for
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.sizing import default_tensor_parallel
from vllm_worker.sizing.bounds import longest_context
from vllm_worker.sizing.capacity import capacity
from vllm_worker.sizing.config import text_model
from vllm_worker.sizing.layer_kinds import with_defaults
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName

USUAL_JOB_TOKENS = 4096
_UNKNOWN_CONTEXT = 2048  # vLLM's choice when the config has none
_GPU_COUNTS = (1, 2, 4, 8)
_SPARE_DISK_GB = 20  # for compile caches
_SLOW_LINK_BYTES_A_SECOND = 50e6
_COMPILE_SECONDS, _LEAST_START_SECONDS = 900, 1800


@dataclass(frozen=True)
class Choice:
    pool: str
    count: int
    gpu_gb: int
    max_context: int
    jobs: int | None  # of `job_tokens` each; None if the cache does not bound them
    usd_per_hour: float


def context_of(model: Model) -> int:
    own = longest_context(with_defaults(text_model(model.config))) or _UNKNOWN_CONTEXT
    return int(model.settings.flags.get(FlagName.MAX_MODEL_LEN) or own)


def job_tokens(model: Model) -> int:
    """The least context that a choice must hold."""
    is_asked_for = FlagName.MAX_MODEL_LEN in model.settings.flags
    return context_of(model) if is_asked_for else min(context_of(model), USUAL_JOB_TOKENS)


def choices_for(
    model: Model, prices: Prices, facts: Facts, count: int | None = None
) -> list[Choice]:
    share = facts.flags[FlagName.GPU_MEMORY_UTILIZATION]
    flags: dict[str, Any] = {share.name: share.default, FlagName.MAX_NUM_SEQS: 1024}
    flags |= sequences_for(model.settings.max_concurrency, model.settings.flags)
    flags |= model.settings.flags
    found = [choice for pool in prices.pools for choice in _in_pool(model, pool, flags, count)]
    return sorted(found, key=lambda choice: (choice.usd_per_hour, choice.count))


def _in_pool(
    model: Model, pool: Pool, flags: Mapping[str, Any], only: int | None
) -> Iterator[Choice]:
    """From the fewest GPUs that fit, up to the fewest that hold the whole context."""
    stages, context = flags.get(FlagName.PIPELINE_PARALLEL_SIZE, 1), context_of(model)
    replicas = flags.get(FlagName.DATA_PARALLEL_SIZE, 1)
    counts = _GPU_COUNTS if only is None else (only // stages // replicas,)
    sizes = [
        size for size in counts if size and default_tensor_parallel(size, model.config) == size
    ]
    if chosen := flags.get(FlagName.TENSOR_PARALLEL_SIZE):
        sizes = [chosen]
    for size in sizes:
        room = capacity(model.weights_bytes, model.config, flags, pool.bytes, size)
        longest, count = room.longest_context(context), size * stages * replicas
        if longest >= job_tokens(model) and count == (only or count):
            price = round(pool.usd_per_hour * count, 2)
            yield Choice(pool.name, count, pool.gb, longest, room.jobs_of(job_tokens(model)), price)
        if longest == context:
            return


def nothing_fits(model: Model, where: str = "any pool, with up to 8 GPUs") -> WorkerError:
    message = (
        f"{model.weights_bytes / 1e9:.1f} GB of weights and {job_tokens(model):,} tokens of "
        f"context do not fit {where}."
    )
    hint = "Use a quantised release, QUANTIZATION=fp8, KV_CACHE_DTYPE=fp8 or a lower MAX_MODEL_LEN."
    return WorkerError(Code.MODEL_TOO_LARGE, message, hint, Blame.DEPLOYMENT)


def disk_gb(files_bytes: int) -> int:
    """RunPod's SDK refuses to start with less than a tenth free."""
    return 5 * math.ceil((files_bytes / 1e9 + _SPARE_DISK_GB) / 0.9 / 5)


def start_variables(files_bytes: int) -> dict[str, str]:
    """Time for a first start, which downloads and compiles."""
    seconds = 300 * math.ceil((files_bytes / _SLOW_LINK_BYTES_A_SECOND + _COMPILE_SECONDS) / 300)
    if seconds <= _LEAST_START_SECONDS:
        return {"RUNPOD_INIT_TIMEOUT": str(_LEAST_START_SECONDS)}
    return dict.fromkeys(("RUNPOD_INIT_TIMEOUT", "VLLM_STARTUP_TIMEOUT"), str(seconds))
