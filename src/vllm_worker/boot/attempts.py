"""What surrounds a start: its deadline, signals, and retries for faults of this host."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Iterator
from typing import NoReturn

from vllm_worker.boot.start import Starter
from vllm_worker.boot.worker import Worker
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.processes import exit_now

logger = logging.getLogger(__name__)

RETRY_DELAYS = (1.0, 4.0)
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def exit_on_stop_signal(status: int) -> None:
    """Until there is a job to finish, nothing is worth waiting for."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: exit_now(status))


def finish_on_stop_signal(stop: asyncio.Event) -> None:
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)


async def start_worker(starter: Starter, retry_delays: tuple[float, ...] = RETRY_DELAYS) -> Worker:
    settings = starter.read_settings()
    with _deadline(settings.startup_timeout, starter):
        for delay in retry_delays:
            try:
                return await starter.start(settings)
            except WorkerError as error:
                if error.blame is not Blame.HOST:
                    raise
                logger.warning("start failed, trying again in %g s. %s", delay, error)
            await asyncio.sleep(delay)
        return await starter.start(settings)


@contextlib.contextmanager
def _deadline(seconds: float, starter: Starter) -> Iterator[None]:
    # A signal, because imports and vLLM's start block the event loop.
    def expire(*_: object) -> NoReturn:
        error = WorkerError(
            "startup_timeout",
            f"The worker was not ready after {seconds:g} s. Finished so far: {starter.phases}.",
            "Raise VLLM_STARTUP_TIMEOUT, or put the model on the volume with `vllm-worker fetch`.",
            Blame.HOST,
        )
        logger.error("%s", error)
        exit_now(1)

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
