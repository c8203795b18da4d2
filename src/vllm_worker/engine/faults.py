"""Turns an exception from vLLM's start into an error that says whose fault it is."""

import re
from collections.abc import Sequence

from vllm_worker.codes import Code
from vllm_worker.engine.adapter_fit.refusal import Refusal
from vllm_worker.engine.child_faults import Cause
from vllm_worker.engine.memory import GpuInUse, TooManySequences
from vllm_worker.engine.packages import QUANTIZATION_PLUGINS, package_missing
from vllm_worker.engine.versions import is_tested, unsupported, vllm_version
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.privacy.secrets import mask_secrets
from vllm_worker.system.wording import shorten

# How hooks/loaders.py begins its refusal. Only the text of that reaches the worker's process.
UNFILLED = "The weights have no tensor for"

_UNSUPPORTED = re.compile(rf"{Code.VLLM_UNSUPPORTED}: (.*) Fix: (.*)")
# What our own code raises when a name that it uses is gone, or takes other arguments.
_MISFIT_TYPES = {"AttributeError", "ImportError", "TypeError"}
_ONLY_A_POINTER = re.compile(r"See (root cause above|stack trace .{0,20}root cause)", re.IGNORECASE)
_FITTING_LENGTH = re.compile(
    r"estimated maximum model length is (\d+)|derived max_model_len \(\w+=(\d+)"
)
_HOST_TYPES = {"OSError", "TimeoutError", "DistError", "AcceleratorError", "ZMQError"}
# transformers raises a bare OSError for faults in a model's files.
_SYSTEM_ERROR = re.compile(r"\[Errno (?!2\]|20\]|21\])|connect|timed out", re.IGNORECASE)

_RECURRENT_BLOCKS = re.compile(r"exceeds available Mamba cache blocks \(([1-9]\d*)\)")
_GPU_IN_USE = re.compile(r"less than desired|Error in memory profiling", re.IGNORECASE)
_UNKNOWN_METHOD = re.compile(r"(?:Unknown|Invalid) quantization method: ([\w-]+)")
_UNKNOWN_MODULE = re.compile(r"No module named '(?!vllm\b|transformers_modules)(\w+)")
_TO_INSTALL = re.compile(r"pip install (?:-U )?['\"]?([A-Za-z][\w-]*(?:\[\w+\])?)")

_KNOWN = (
    (
        rf"{UNFILLED}|weights were not initialized from checkpoint|tied weight is uninitialized",
        Code.WEIGHTS_UNUSABLE,
        "Save the whole model again, with the config.json that belongs to it. If lm_head is meant "
        "to be the embeddings, set tie_word_embeddings to true there. If the weights hold only "
        "the text part of a multimodal model, set LANGUAGE_MODEL_ONLY=true.",
        Blame.DEPLOYMENT,
    ),
    (
        r"Insufficient space in /dev/shm|shared memory segment|unable to .{0,30}shared memory",
        Code.HOST_FAULT,
        "Give the container more shared memory (--shm-size or --ipc=host). With one GPU, "
        "unsetting DISTRIBUTED_EXECUTOR_BACKEND avoids the need.",
        Blame.HOST,
    ),
    (
        r"(Min(imum)?|Required) capability|(requires?|only supported on).{0,40}compute capability"
        r"|compute capability not supported|no kernel image is available"
        r"|out of resource: shared memory",
        Code.GPU_UNAVAILABLE,
        "This GPU is too old for the model or its quantisation. Take its type off the endpoint.",
        Blame.HOST,
    ),
    (
        r"out of memory|OutOfMemoryError|MemoryError|No available memory|Cannot allocate memory"
        r"|less than requested|can't allocate memory|Cannot auto-fit|_ALLOC_FAILED"
        r"|larger than the available KV cache|exceeds available Mamba cache"
        # On a MIG slice, torch fails to ask NVML who holds the memory that has just run out.
        r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED.{0,200}CUDACachingAllocator",
        Code.OUT_OF_MEMORY,
        "Use a larger GPU, more GPUs or a quantised model, or lower MAX_NUM_SEQS. If another "
        "process holds the memory, lower GPU_MEMORY_UTILIZATION.",
        Blame.HOST,
    ),
    (
        r"Failed to infer device type|No CUDA GPUs|no NVIDIA driver|driver.{0,40}(too old|insuffi)"
        r"|CUDA (\w+ )?error|NCCL error|cudaGetDeviceCount|libcuda\.so|NVMLError|CUDA_ERROR_"
        r"|driver initialization failed|unsupported toolchain|Triton Error \[CUDA\]"
        r"|\b0 active drivers",
        Code.GPU_UNAVAILABLE,
        "Run on a host with a working GPU, and limit the endpoint's allowed CUDA versions to "
        "those this image supports. On a machine without a GPU, use `make run`.",
        Blame.HOST,
    ),
    (
        r"architectures? .{0,200}(not supported|failed to be inspected)"
        r"|does not recognize this architecture",
        Code.UNSUPPORTED_ARCHITECTURE,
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
            Code.ENGINE_KILLED,
            "The engine's process was killed during start-up and reported no error.",
            "The usual cause is the container's memory limit: use a host with more RAM.",
            Blame.HOST,
        )
    # Patterns are matched against the unmasked text: a masked value may be one of their words.
    whole = " ".join(str(cause).split())
    said, text = shorten(whole, 2000), shorten(mask_secrets(whole), 2000)
    message = f"vLLM could not start. {text}"
    known = (
        _explain_misfit(cause, text)
        or _explain_adapter(text)
        or _explain_length(said, text)
        or _explain_memory(said, message)
        or _explain_package(said, message)
    )
    if known:
        return known
    for pattern, code, hint, blame in _KNOWN:
        if re.search(pattern, said, re.IGNORECASE):
            return WorkerError(code, message, hint, blame)
    if _HOST_TYPES.intersection(cause.types) and (
        "OSError" not in cause.types or _SYSTEM_ERROR.search(said)
    ):
        hint = "Check this host's disk, network and GPU; another host may start."
        return WorkerError(Code.HOST_FAULT, message, hint, Blame.HOST)
    hint = "Correct the setting or model file named above; the worker's log has vLLM's full report."
    return WorkerError(Code.ENGINE_START_FAILED, message, hint, Blame.DEPLOYMENT)


def _explain_misfit(cause: Cause, text: str) -> WorkerError | None:
    """No setting is to blame if the worker does not fit the installed vLLM."""
    refusal = _UNSUPPORTED.search(text)
    if refusal:
        return WorkerError(Code.VLLM_UNSUPPORTED, refusal[1], refusal[2], Blame.DEPLOYMENT)
    is_misfit = cause.is_from_our_code and _MISFIT_TYPES.intersection(cause.types)
    if is_misfit and not is_tested(vllm_version()):
        return unsupported(vllm_version(), text)
    return None


def _explain_adapter(text: str) -> WorkerError | None:
    refusal = Refusal.within(text)
    if not refusal:
        return None
    message = text[text.index("The adapter ") : text.rindex(" Fix: ")]
    return WorkerError(Code.ADAPTER_UNUSABLE, message, refusal.fix, Blame.DEPLOYMENT)


def _explain_length(said: str, text: str) -> WorkerError | None:
    fits = _FITTING_LENGTH.search(said)
    if not fits:
        return None
    return WorkerError(
        Code.MAX_MODEL_LEN_TOO_LARGE,
        f"MAX_MODEL_LEN is more than this model and memory allow. {text}",
        f"Set MAX_MODEL_LEN={fits[1] or fits[2]} or less, or unset it for the most that fits.",
        Blame.DEPLOYMENT,
    )


def _explain_memory(said: str, message: str) -> WorkerError | None:
    blocks = _RECURRENT_BLOCKS.search(said)
    if blocks:
        hint = f"Set MAX_NUM_SEQS={blocks[1]} or less, or unset it for a value that fits."
        error = TooManySequences(Code.OUT_OF_MEMORY, message, hint, Blame.HOST)
        error.most = int(blocks[1])
        return error
    if _GPU_IN_USE.search(said):
        hint = "Another process uses this GPU. If it is meant to, lower GPU_MEMORY_UTILIZATION."
        return GpuInUse(Code.OUT_OF_MEMORY, message, hint, Blame.HOST)
    return None


def _explain_package(said: str, message: str) -> WorkerError | None:
    method = _UNKNOWN_METHOD.search(said)
    if method and method[1] in QUANTIZATION_PLUGINS:
        return package_missing(message, QUANTIZATION_PLUGINS[method[1]])
    named = _TO_INSTALL.search(said)
    if named and "ImportError: " in said:
        return package_missing(message, named[1])
    module = _UNKNOWN_MODULE.search(said)
    if module:
        # We know only the module's name, and a package of that name may be a stranger's.
        hint = f"Install the package that provides {module[1]} where the worker runs."
        return WorkerError(Code.PACKAGE_MISSING, message, hint, Blame.DEPLOYMENT)
    return None
