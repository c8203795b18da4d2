"""A started worker. It sends every request to the engine, and notices if the engine dies."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import TYPE_CHECKING

from vllm_worker.codes import Code
from vllm_worker.engine import health
from vllm_worker.engine.call import JSON_HEADERS, Call, Headers
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs import JobContext, Output, Presenter, Request, engine_errors
from vllm_worker.jobs.refusals import quote
from vllm_worker.serving.adapter_pool import AdapterPool
from vllm_worker.serving.running_job import RunningJob
from vllm_worker.settings import Settings
from vllm_worker.system.host_memory import Housekeeper

if TYPE_CHECKING:
    from vllm_worker.engine.async_engine import Engine

logger = logging.getLogger(__name__)

# Shared by all streams. A POST costs this process far more than a token, so without a bound a
# quick platform would have it post token by token and hold the engine back.
CHUNKS_PER_SECOND = 1000


class Worker:
    def __init__(
        self,
        settings: Settings,
        engine: "Engine",
        context: JobContext,
        description: Mapping[str, object],
        lost_node: Callable[[], WorkerError | None] = lambda: None,
        adapters: AdapterPool | None = None,
    ) -> None:
        self._adapters = adapters
        self.loop = asyncio.get_running_loop()
        self.settings = settings
        self.context = context
        self.has_own_handler = False
        self.fault: WorkerError | None = None
        self.lost = asyncio.Event()
        self._engine = engine
        self._description = description
        self._lost_node = lost_node
        self._calls: set[Call] = set()
        self._readers: Counter[RunningJob] = Counter()
        self._watch = asyncio.create_task(self._watch_engine())
        self._housekeeping = asyncio.create_task(Housekeeper().run())

    def status(self) -> dict[str, object]:
        return {
            **self._description,
            "has_own_handler": self.has_own_handler,
            "load": {**self._engine.load(), "max_concurrency": self.settings.max_concurrency},
            "pid": os.getpid(),
            "engine_pids": self._engine.processes.pids(),
        }

    def check_health(self) -> None:
        """Raises if the engine is dead or stopped. vLLM's check passes while its process exists."""
        self._raise_engine_fault()
        if self._engine.is_stopped:
            hint = "It is replaced once a job has waited for ENGINE_HANG_TIMEOUT."
            raise WorkerError(
                Code.ENGINE_HUNG, "The engine's process is stopped.", hint, Blame.HOST
            )

    def next_chunk_at(self) -> float:
        return time.monotonic() + len(self._readers) / CHUNKS_PER_SECOND

    async def exchange(
        self,
        job: RunningJob,
        presenter: Presenter,
        headers: Headers = JSON_HEADERS,
        *,
        is_part: bool = False,
    ) -> AsyncGenerator[Output, None]:
        """Sends the presenter's request. Each output holds all that came since the last one.

        The outputs of a part, such as a batch's item, do not go to the job's reader as they are.
        """
        request = presenter.request
        try:
            release = await self._prepare(job, request)
        except BaseException:
            job.release(request)
            raise
        call = Call(self._engine.app, request, presenter, job.with_trace(headers), job)
        # The request's room is freed when the engine is done, not when its outputs have been read.
        # A handler may make another request before it reads on, and that would wait for ever.
        call.task.add_done_callback(lambda _: job.release(request))
        if release:
            call.task.add_done_callback(lambda _: release())
        if not is_part:
            job.presenter = presenter
        self._calls.add(call)
        self._readers[job] += 1
        try:
            with job.holding(call, presenter):
                finished, next_chunk_at = False, 0.0
                while not finished:
                    await call.wait_for_end(next_chunk_at - time.monotonic())
                    await call.wait_for_news()
                    finished = call.finished
                    while outputs := presenter.take():
                        if presenter.has_failed:
                            self._raise_engine_fault()
                        if presenter.is_paced and not is_part:
                            next_chunk_at = self.next_chunk_at()
                        for output in outputs:
                            if not is_part:
                                job.saw(output, presenter)
                            yield output
                        if not finished:
                            break
                if call.error:
                    raise call.error
        except WorkerError as reported:
            failed_early = presenter.has_failed and not call.reached_engine
            ours = engine_errors.before_the_engine(reported) if failed_early else reported
            raise self._engine_fault() or ours from None
        finally:
            self._calls.discard(call)
            self._readers[job] -= 1
            if not self._readers[job]:
                del self._readers[job]

    async def _prepare(self, job: RunningJob, request: Request) -> Callable[[], None] | None:
        """Checks that the request may go ahead. Returns the function that releases its adapter."""
        ended = self.fault or job.ending
        if ended:
            raise ended
        job.route = job.route or request.route
        job.warn(request.warnings)
        if request.route in ("/health", "/ping"):
            self.check_health()
        return await self._adapter_for(job, request.model)

    async def _adapter_for(self, job: RunningJob, name: str | None) -> Callable[[], None] | None:
        context = self.context
        if not (self._adapters and name) or name in (context.served_model, *context.other_models):
            return None
        if self._engine.adapters.is_the_owners(name):
            return None
        try:
            release = await job.guarded(self._adapters.acquire(name))
        except WorkerError as error:
            raise self._engine_fault() or error from None
        if release is None:
            message = f"{quote(name)} is neither a served model nor an adapter in LORA_SOURCES."
            hint = f'Check the name, or leave "model" out for {context.served_model}.'
            raise WorkerError(Code.UNKNOWN_MODEL, message, hint)
        ended = self.fault or job.ending
        if ended:
            release()
            raise ended
        return release

    def lose_engine(self, fault: WorkerError) -> None:
        if self.fault:
            return
        self.fault = self._lost_node() or fault
        logger.error("%s", self.fault)
        self.lost.set()
        for call in self._calls:
            call.abort(self.fault)

    def _engine_fault(self) -> WorkerError | None:
        """vLLM's reply to a dead engine is a plain error, and may come before the watch sees it."""
        if self._engine.dead:
            self.lose_engine(health.death(self._engine))
        return self.fault

    def _raise_engine_fault(self) -> None:
        fault = self._engine_fault()
        if fault:
            raise fault

    async def _watch_engine(self) -> None:
        timeout = self.settings.engine_hang_timeout
        self.lose_engine(await health.wait_for_fault(self._engine, timeout))
