"""Has the engine spawned, and says why, when this process can no longer be forked for it."""

import contextlib
import logging
import os
import traceback
from collections.abc import Iterator

import torch
from vllm.utils import system_utils

from vllm_worker.engine.cuda_state import is_cuda_open

logger = logging.getLogger(__name__)

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_openers: list[str] = []


def _note_opener() -> None:
    imports = [frame.filename for frame in traceback.extract_stack() if frame.name == "<module>"]
    _openers.extend(path.rpartition("-packages/")[2] for path in imports[1:][-1:])


@contextlib.contextmanager
def spawning_once_cuda_is_open() -> Iterator[None]:
    """vLLM's own check sees only what torch opened, and comes after imports that may open CUDA."""
    stock = getattr(system_utils, "_maybe_force_spawn", None)
    if stock is None:
        yield
        return

    def check() -> None:
        if os.environ.get(START_METHOD) != "spawn" and is_cuda_open():
            cause = f"importing {_openers[0]}" if _openers else "something"
            logger.warning(
                "the engine is spawned, not forked, and imports vLLM again: %s opened CUDA in the"
                " worker's process, and a fork of that cannot use the GPU",
                cause,
            )
            os.environ[START_METHOD] = "spawn"
        stock()

    system_utils._maybe_force_spawn = check
    try:
        yield
    finally:
        system_utils._maybe_force_spawn = stock


if not torch.cuda.is_initialized():
    torch.cuda._lazy_call(_note_opener)
