"""A started worker: runs jobs on its engine, and knows when the engine is lost."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from vllm_worker import __version__
from vllm_worker.boot.cluster import Cluster
from vllm_worker.boot.files import Files
from vllm_worker.boot.job_log import JobLog
from vllm_worker.boot.phases import Phases
from vllm_worker.engine import health
from vllm_worker.engine.call import JSON_HEADERS, Call, Headers, Outgoing, Reader
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.facts import Facts
from vllm_worker.jobs import JobContext, Presenter, parse_job
from vllm_worker.processes import descendants
from vllm_worker.settings import Settings

if TYPE_CHECKING:
    from vllm_worker.engine.seam import Engine

logger = logging.getLogger(__name__)

# Shared by all streams. A POST costs this process far more than a token, so without a bound a
# quick platform would have it post token by token and hold the engine back.
CHUNKS_PER_SECOND = 1000


class Worker:
    def __init__(
        self,
        settings: Settings,
        facts: Facts,
        files: Files,
        engine: "Engine",
        cluster: Cluster,
        phases: Phases,
    ) -> None:
        self.settings = settings
        self.fault: WorkerError | None = None
        self.lost = asyncio.Event()
        self._engine = engine
        self._cluster = cluster
        self._calls: set[Call] = set()
        self._description = {
            "version": __version__,
            "vllm_version": facts.vllm_version,
            "model": settings.flags["served_model_name"][0],
            "context_length": engine.context_length,
            "files": files.models.report,
            "startup": {
                "seconds": round(phases.total, 2),
                "phases": dict(phases.seconds),
                "cache": files.cache_state,
            },
        }
        engine.app.add_api_route("/worker/status", self.status, response_model=None)
        self.context = JobContext(
            served_model=settings.flags["served_model_name"][0],
            other_models=(
                *settings.flags["served_model_name"][1:],
                *(adapter["name"] for adapter in settings.flags.get("lora_modules", ())),
            ),
            routes=engine.routes,
            facts=facts,
            native_stream_format=settings.native_stream_format,
            raw_openai_output=settings.raw_openai_output,
            allowed_routes=settings.allowed_routes,
            has_chat_template=files.models.has_chat_template,
        )
        self._watch = asyncio.create_task(self._watch_engine())
        cluster.on_node_lost(self._lose_engine)

    async def status(self) -> dict[str, Any]:
        return {
            **self._description,
            "load": {**self._engine.load(), "max_concurrency": self.settings.max_concurrency},
            "pid": os.getpid(),
            "engine_pids": descendants(),
        }

    async def run_job(self, job: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        """Each output holds all that arrived since the caller last asked."""
        with JobLog(job.get("id")) as log:
            request = parse_job(job.get("input"), self.context)
            log.route = request.route
            presenter = Presenter(request, self.context)
            try:
                with self.calling(request, presenter) as call:
                    finished, next_chunk_at = False, 0.0
                    while not finished:
                        await call.wait_for_end(next_chunk_at - time.monotonic())
                        await call.wait_for_news()
                        finished = call.finished
                        while outputs := presenter.take():
                            log.saw_output()
                            next_chunk_at = time.monotonic() + len(self._calls) / CHUNKS_PER_SECOND
                            for output in outputs:
                                yield output
                            if not finished:
                                break
                    if call.error:
                        raise call.error
            except WorkerError as reported:
                error = self.engine_fault() or reported
                log.fail(error)
                if (event := presenter.error_output(error)) is not None:
                    yield event
                raise error from None
            finally:
                log.usage = presenter.usage

    @contextlib.contextmanager
    def calling(
        self, request: Outgoing, reader: Reader, headers: Headers = JSON_HEADERS
    ) -> Iterator[Call]:
        """A request that ends with this block, at REQUEST_TIMEOUT, or with the engine."""
        if self.fault:
            raise self.fault
        call = Call(self._engine.app, request, reader, headers)
        self._calls.add(call)
        timer = None
        if limit := self.settings.request_timeout:
            timer = asyncio.get_running_loop().call_later(limit, lambda: call.abort(_late(limit)))
        try:
            yield call
        finally:
            call.abort()
            self._calls.discard(call)
            if timer:
                timer.cancel()

    def engine_fault(self) -> WorkerError | None:
        """vLLM's reply to a dead engine is a plain error, and may come before the watch sees it."""
        if self._engine.dead:
            self._lose_engine(health.death(self._engine))
        return self.fault

    async def _watch_engine(self) -> None:
        self._lose_engine(
            await health.wait_for_fault(self._engine, self.settings.engine_hang_timeout)
        )

    def _lose_engine(self, fault: WorkerError) -> None:
        if self.fault:
            return
        self.fault = self._cluster.lost_node() or fault
        logger.error("%s", self.fault)
        self.lost.set()
        for call in self._calls:
            call.abort(self.fault)


def _late(limit: float) -> WorkerError:
    return WorkerError(
        "request_timeout",
        f"The request was still running after {limit:g} s.",
        "Ask for fewer tokens, or raise REQUEST_TIMEOUT.",
        Blame.REQUEST,
    )
