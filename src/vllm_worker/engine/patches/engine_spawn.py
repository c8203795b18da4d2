"""Makes vLLM spawn the engine when this process can no longer be forked, and logs the reason."""

import contextlib
import logging
import traceback
from collections.abc import Callable

import torch

from vllm_worker.engine.cuda_state import is_cuda_open
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.system import environment, fork_safety

logger = logging.getLogger(__name__)

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_openers: list[str] = []


def _note_opener() -> None:
    """torch calls this when it opens CUDA. It notes the module that was being imported."""
    imports = [frame.filename for frame in traceback.extract_stack() if frame.name == "<module>"]
    _openers.extend(path.rpartition("-packages/")[2] for path in imports[1:][-1:])


def reason_to_spawn() -> str | None:
    if is_cuda_open() and not fork_safety.hazard():
        cause = f"importing {_openers[0]}" if _openers else "something"
        return f"{cause} opened CUDA in the worker's process, and a fork of that cannot use the GPU"
    return fork_safety.hazard()


def spawning_if_need_be() -> contextlib.AbstractContextManager[object]:
    """vLLM's own check sees only whether torch has opened CUDA.

    Ours cannot simply run before the launch, since vLLM imports more before it starts a process.
    """
    return replace("spawn_check", {"_maybe_force_spawn": _with_our_check})


def _with_our_check(vllms_check: Callable[[], None]) -> Callable[[], None]:
    def check() -> None:
        reason = None if environment.shared(START_METHOD) == "spawn" else reason_to_spawn()
        if reason:
            logger.warning("the engine is spawned, not forked, and imports vLLM again: %s", reason)
            environment.write({START_METHOD: "spawn"})
        vllms_check()

    return check


if not torch.cuda.is_initialized() and replace("cuda_opener"):
    torch.cuda._lazy_call(_note_opener)
