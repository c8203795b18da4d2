"""The handler for the SDK's own job loop, which has no start-up hook."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from vllm_worker.boot.attempts import start_worker
from vllm_worker.boot.start import Starter
from vllm_worker.boot.worker import Worker
from vllm_worker.errors import WorkerError
from vllm_worker.logs import configure_logging
from vllm_worker.processes import exit_now, keep_connections_from_forks, tie_forks_to_parent

# Time for the SDK to report the failed jobs of a lost engine.
_GRACE_SECONDS = 3


class _LazyWorker:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._starter: Starter | None = None
        self._worker: Worker | None = None

    async def get(self) -> Worker:
        async with self._lock:
            if self._starter is None:
                configure_logging()
                tie_forks_to_parent()
                keep_connections_from_forks()  # the SDK's polls are already open
                self._starter = Starter()
            if self._worker is None:
                self._worker = await start_worker(self._starter, retry_delays=())
                self._exit = asyncio.create_task(_exit_when_lost(self._worker))
            return self._worker


async def _exit_when_lost(worker: Worker) -> None:
    await worker.lost.wait()
    await asyncio.sleep(_GRACE_SECONDS)
    exit_now(1)


_lazy = _LazyWorker()


async def handler(job: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
    """Yields a job's outputs. The first job starts the engine."""
    try:
        worker = await _lazy.get()
        async with contextlib.aclosing(worker.run_job(job)) as outputs:
            async for output in outputs:
                yield output
    except WorkerError as error:
        yield {"error": error.to_json()}
