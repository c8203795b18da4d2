"""Ends a start that takes too long. At a terminal, it also prints that the start goes on."""

import contextlib
import logging
import math
import os
import signal
from collections.abc import Callable, Iterator

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.startup.phases import Phases
from vllm_worker.system.logs import is_quiet
from vllm_worker.system.processes import exit_now, process_age

logger = logging.getLogger(__name__)

_SLICES = 10
_NEWS_SECONDS = 15


@contextlib.contextmanager
def deadline(
    seconds: float, phases: Phases, before_exit: Callable[[WorkerError], None] | None = None
) -> Iterator[None]:
    """Exits the process if the block takes longer than `seconds`.

    It uses a signal, because imports and vLLM's start block the event loop. The time is counted in
    slices, so that a pause of the whole process, as under FlashBoot, costs one slice at most.
    """
    shows_progress = is_quiet()
    left = slices = max(_SLICES, math.ceil(seconds / _NEWS_SECONDS) if shows_progress else 0)

    def tick(*_: object) -> None:
        nonlocal left
        left -= 1
        if left:
            if shows_progress:  # not through the logger, which this may have interrupted
                os.write(2, b"still starting, after %d s\n" % process_age())
            return
        error = WorkerError(
            Code.STARTUP_TIMEOUT,
            f"The worker was not ready after {seconds:g} s. Finished so far: {phases}.",
            "Raise VLLM_STARTUP_TIMEOUT, or put the model on the volume with `vllm-worker fetch`.",
            Blame.HOST,
        )
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            logger.error("%s", error)
            if before_exit:
                before_exit(error)
        finally:
            exit_now(1)

    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, seconds / slices, seconds / slices)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
