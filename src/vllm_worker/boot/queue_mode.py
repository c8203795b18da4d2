"""The life of a worker on RunPod's queue. Returns the process's exit status."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any

from vllm_worker import platform
from vllm_worker.boot.attempts import exit_on_stop_signal, finish_on_stop_signal, start_worker
from vllm_worker.boot.job_log import JobLog
from vllm_worker.boot.start import Starter
from vllm_worker.boot.worker import Worker
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs import Aggregate
from vllm_worker.processes import keep_connections_from_forks
from vllm_worker.settings import Settings

logger = logging.getLogger(__name__)

# Slow enough that healthy workers get nearly all of a shared queue.
_SECONDS_BETWEEN_REFUSALS = 3.0


async def work_queue() -> int:
    exit_on_stop_signal(0)
    starter = Starter(takes_queue_jobs=True)
    stop = asyncio.Event()
    try:
        worker = await start_worker(starter)
    except WorkerError as error:
        logger.error("%s", error)
        if error.blame is Blame.HOST or not starter.is_head:
            return 1
        refuser = _Refuser(starter)
        await refuser.run(stop)
        if refuser.worker is None:
            return int(refuser.host_failed)
        worker = refuser.worker

    finish_on_stop_signal(stop)
    with _setting(stop, when=worker.lost):
        await platform.take_jobs(
            worker.run_job,
            concurrency=worker.settings.max_concurrency,
            stop=stop,
            new_aggregate=Aggregate,
            abandon=worker.lost,
        )
    return int(worker.fault is not None)


@contextlib.contextmanager
def _setting(event: asyncio.Event, *, when: asyncio.Event) -> Iterator[None]:
    async def relay() -> None:
        await when.wait()
        event.set()

    task = asyncio.create_task(relay())
    try:
        yield
    finally:
        task.cancel()


class _Refuser:
    """Answers jobs with a fault that a restart would not cure, until the owner repairs it."""

    def __init__(self, starter: Starter) -> None:
        self.worker: Worker | None = None
        self.host_failed = False
        self._starter = starter
        self._done = asyncio.Event()

    async def run(self, stop: asyncio.Event) -> None:
        default = Settings.model_fields["startup_fault_idle_timeout"].default
        settings = self._starter.settings
        idle = settings.startup_fault_idle_timeout if settings else default
        logger.error("answering jobs with this error; exiting after %g s without one", idle)
        finish_on_stop_signal(stop)
        # After a repair the engine is forked beside an open poll, which would swallow a cancel.
        keep_connections_from_forks()
        with _setting(self._done, when=stop):
            await platform.take_jobs(
                self._run_job,
                concurrency=1,
                stop=self._done,
                new_aggregate=Aggregate,
                pace=_SECONDS_BETWEEN_REFUSALS,
                idle_exit=idle,
            )

    async def _run_job(self, job: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        # Checked with the job in hand: a repair made during the long poll must count for it.
        try:
            self.worker = await start_worker(self._starter, retry_delays=())
        except WorkerError as error:
            if error.blame is Blame.HOST:
                logger.error("%s", error)
                self.host_failed = True
                self._done.set()
            with JobLog(job.get("id")):
                raise
        self._done.set()
        async with contextlib.aclosing(self.worker.run_job(job)) as outputs:
            async for output in outputs:
                yield output
