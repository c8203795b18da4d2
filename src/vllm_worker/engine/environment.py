"""The variables that vLLM must find when it is imported."""

import os
from collections.abc import Mapping
from typing import Any

import psutil

from vllm_worker.engine.defaults import is_eager_on_cpu
from vllm_worker.engine.device import is_cpu_build

_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "nnodes")


def uses_one_device(flags: Mapping[str, Any]) -> bool:
    return all(flags.get(name, 1) == 1 for name in _PARALLEL_SIZES)


def prepare_environment(flags: Mapping[str, Any]) -> None:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if not is_cpu_build():
        return
    # oneDNN keeps a kernel for each batch size of each layer shape, 1,024 by default, so memory
    # creeps up for thousands of jobs. vLLM holds 32 sizes of about five shapes.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "160")
    if is_eager_on_cpu(flags):
        # Even in eager mode, vLLM's sampler would stall the first job to compile C++.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    if uses_one_device(flags):
        # Otherwise vLLM puts a CPU model in a third process, only to pin its threads.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        # OpenMP's threads spin while they wait for each other, so one that has to share its core
        # with this process stalls them all.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _physical_cores() - 1)))


def _physical_cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(int(psutil.cpu_count(logical=False) or allowed), allowed)
