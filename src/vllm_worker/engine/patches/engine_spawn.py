"""Has the engine spawned, and says why, when this process can no longer be forked for it."""

import contextlib
import logging
import traceback

import torch
from vllm.utils import system_utils

from vllm_worker.engine.cuda_state import is_cuda_open
from vllm_worker.engine.patches.unlisted import replaced
from vllm_worker.system import environment, fork_safety

logger = logging.getLogger(__name__)

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_openers: list[str] = []


def _note_opener() -> None:
    imports = [frame.filename for frame in traceback.extract_stack() if frame.name == "<module>"]
    _openers.extend(path.rpartition("-packages/")[2] for path in imports[1:][-1:])


def reason_to_spawn() -> str | None:
    if is_cuda_open() and not fork_safety.hazard():
        cause = f"importing {_openers[0]}" if _openers else "something"
        return f"{cause} opened CUDA in the worker's process, and a fork of that cannot use the GPU"
    return fork_safety.hazard()


def spawning_if_need_be() -> contextlib.AbstractContextManager[None]:
    """vLLM's own check sees only what torch opened, and comes after imports that may open CUDA."""
    stock = getattr(system_utils, "_maybe_force_spawn", None)

    def decide() -> None:
        if environment.shared(START_METHOD) != "spawn" and (reason := reason_to_spawn()):
            logger.warning("the engine is spawned, not forked, and imports vLLM again: %s", reason)
            environment.write({START_METHOD: "spawn"})

    if stock is None:
        decide()
        return contextlib.nullcontext()

    def check() -> None:
        decide()
        stock()

    return replaced(system_utils, "_maybe_force_spawn", check)


if not torch.cuda.is_initialized():
    torch.cuda._lazy_call(_note_opener)
