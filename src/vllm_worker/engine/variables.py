"""The variables that vLLM must find when it is imported."""

import os
import tempfile
from collections.abc import Mapping

import psutil

from vllm_worker.engine.defaults import is_eager_on_cpu
from vllm_worker.vllm_facts.flag_names import FlagName

_PARALLEL_SIZES = (
    FlagName.TENSOR_PARALLEL_SIZE,
    FlagName.PIPELINE_PARALLEL_SIZE,
    FlagName.DATA_PARALLEL_SIZE,
    FlagName.NNODES,
)
# A socket's path may have 107 bytes, and vLLM's names take 37.
_LONGEST_SOCKET_FOLDER = 70
# vLLM's own limit would let one picture fill the memory. This is above a 64-megapixel photo.
PICTURE_LIMIT = {"VLLM_MAX_IMAGE_PIXELS": "70000000"}


def uses_one_device(flags: Mapping[str, object]) -> bool:
    return all(flags.get(name, 1) == 1 for name in _PARALLEL_SIZES)


def engine_variables(flags: Mapping[str, object], *, on_cpu: bool) -> dict[str, str]:
    """Defaults, for the variables that the owner left unset."""
    variables = {"VLLM_NO_USAGE_STATS": "1"}
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER:
        variables["VLLM_RPC_BASE_PATH"] = "/dev/shm"
    if not on_cpu:
        return variables
    # oneDNN keeps a kernel for each batch size of each layer shape, 1,024 by default, so memory
    # creeps up for thousands of jobs. vLLM holds 32 sizes of about five shapes.
    variables["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = "160"
    if is_eager_on_cpu(flags):
        # Even in eager mode, vLLM's sampler would stall the first job to compile C++.
        variables["TORCHDYNAMO_DISABLE"] = "1"
    if uses_one_device(flags):
        # Otherwise vLLM puts a CPU model in a third process, only to pin its threads.
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        # OpenMP's threads spin while they wait for each other, so one that has to share its core
        # with this process stalls them all.
        variables["OMP_NUM_THREADS"] = str(max(1, _physical_cores() - 1))
    return variables


def _physical_cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(int(psutil.cpu_count(logical=False) or allowed), allowed)
