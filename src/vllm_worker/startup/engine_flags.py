"""The flags that the engine is started with: the owner's, the store's paths, and our defaults."""

import logging
from pathlib import Path

from vllm_worker.engine.defaults import cpu_dtype, media_cache_for, sequences_for, with_defaults
from vllm_worker.settings import Settings
from vllm_worker.sizing import tensor_parallel_size
from vllm_worker.startup.models.model_files import Models
from vllm_worker.system.host_memory import memory_limit
from vllm_worker.vllm_facts.flag_names import FlagName

logger = logging.getLogger(__name__)


def engine_flags(settings: Settings, models: Models, jobs: int | None) -> dict[str, object]:
    """Needs vLLM imported. `jobs` is how many run at once, if anything bounds that."""
    from vllm_worker.engine.async_engine import gpu_count, on_cpu

    merged = {**media_cache_for(memory_limit()), **settings.flags, **models.flags}
    flags = with_defaults(
        {name: value for name, value in merged.items() if value is not None},
        on_cpu=on_cpu(),
        cpu_cache_is_set="VLLM_CPU_KVCACHE_SPACE" in settings.variables,
    )
    if on_cpu():
        if flags.get(FlagName.DTYPE, "auto") == "auto":
            flags[FlagName.DTYPE] = cpu_dtype(Path("/proc/cpuinfo").read_text(), models.config)
        logger.warning(
            "running on the CPU, in %s: good for development only", flags[FlagName.DTYPE]
        )
        return flags
    if FlagName.TENSOR_PARALLEL_SIZE not in flags:
        size = tensor_parallel_size(flags, gpu_count(), models.config)
        gpus = gpu_count() * flags.get(FlagName.NNODES, 1)
        logger.info("tensor parallel size %d, of %d GPUs", size, gpus)
        flags[FlagName.TENSOR_PARALLEL_SIZE] = size
    sequences = sequences_for(jobs, flags) if jobs and FlagName.MAX_NUM_SEQS not in flags else None
    if sequences:
        logger.info(
            "MAX_NUM_SEQS is %d, for %d jobs at once", sequences[FlagName.MAX_NUM_SEQS], jobs
        )
        flags |= sequences
    return flags
