"""Turns an exception from vLLM's start into an error that says whose fault it is."""

import re
from collections.abc import Sequence

from vllm_worker.engine.child_faults import Cause
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.logs import mask_secrets

_ONLY_A_POINTER = re.compile(r"See (root cause above|stack trace for root cause)", re.IGNORECASE)
_FITTING_LENGTH = re.compile(
    r"estimated maximum model length is (\d+)|derived max_model_len \(\w+=(\d+)"
)
_HOST_TYPES = {"OSError", "TimeoutError", "DistError", "AcceleratorError", "ZMQError"}
# transformers raises a bare OSError for faults in a model's files.
_SYSTEM_ERROR = re.compile(r"\[Errno (?!2\]|20\]|21\])|connect|timed out", re.IGNORECASE)

_KNOWN = (
    (
        r"out of memory|OutOfMemoryError|MemoryError|No available memory|Cannot allocate memory"
        r"|less than (desired|requested)|can't allocate memory|Cannot auto-fit",
        "out_of_memory",
        "Use a larger GPU, more GPUs or a quantised model, or lower MAX_NUM_SEQS. If another "
        "process holds the memory, lower GPU_MEMORY_UTILIZATION.",
        Blame.HOST,
    ),
    (
        r"Failed to infer device type|No CUDA GPUs|no NVIDIA driver|driver.{0,40}(too old|insuffi)"
        r"|CUDA (\w+ )?error|NCCL error|cudaGetDeviceCount|libcuda\.so",
        "gpu_unavailable",
        "Run on a host with a working GPU, and limit the endpoint's allowed CUDA versions to "
        "those this image supports. On a machine without a GPU, use `make run`.",
        Blame.HOST,
    ),
    (
        r"architectures? .{0,200}(not supported|failed to be inspected)"
        r"|does not recognize this architecture",
        "unsupported_architecture",
        "Choose a model that this vLLM version supports, or an image with a newer vLLM.",
        Blame.DEPLOYMENT,
    ),
)


def root_cause(error: BaseException, from_children: Sequence[Cause]) -> Cause | None:
    """None means that a child was killed and had no time to say anything."""
    if not _ONLY_A_POINTER.search(str(error)):
        return Cause.of(error)
    # Children also log faults that they survive, so the last real one is the fatal one.
    return next((c for c in reversed(from_children) if not _ONLY_A_POINTER.search(c.text)), None)


def explain_start_failure(cause: Cause | None) -> WorkerError:
    if cause is None:
        return WorkerError(
            "engine_killed",
            "The engine's process was killed during start-up and reported no error.",
            "The usual cause is the container's memory limit: use a host with more RAM.",
            Blame.HOST,
        )
    text = mask_secrets(" ".join(str(cause).split()))[:2000]
    if fits := _FITTING_LENGTH.search(text):
        return WorkerError(
            "max_model_len_too_large",
            f"MAX_MODEL_LEN is more than this model and memory allow. {text}",
            f"Set MAX_MODEL_LEN={fits[1] or fits[2]} or less, or unset it for the most that fits.",
            Blame.DEPLOYMENT,
        )
    message = f"vLLM could not start. {text}"
    for pattern, code, hint, blame in _KNOWN:
        if re.search(pattern, text, re.IGNORECASE):
            return WorkerError(code, message, hint, blame)
    if _HOST_TYPES.intersection(cause.types) and (
        "OSError" not in cause.types or _SYSTEM_ERROR.search(text)
    ):
        hint = "Check this host's disk, network and GPU; another host may start."
        return WorkerError("host_fault", message, hint, Blame.HOST)
    hint = "Correct the setting or model file named above; the worker's log has vLLM's full report."
    return WorkerError("engine_start_failed", message, hint, Blame.DEPLOYMENT)
