"""The routes that the SDK calls from a worker, with faults that tests can inject."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from vllm_worker.emulator import bodies
from vllm_worker.emulator.queue import Job, JobQueue, Status

LONG_POLL_SECONDS = 20.0


@dataclass(frozen=True)
class ChunkFault:
    is_taken: bool  # whether the chunk is added to the stream despite the fault
    status: int | None = None  # None drops the connection


class WorkerApi:
    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue
        self.latency = 0.0  # seconds added to each POST from a worker
        self.posts_in_flight = 0
        self.dumps: Callable[[object], str] = json.dumps  # writes the jobs that are handed out
        self.chunk_faults: deque[ChunkFault | None] = deque()  # one for each of the next chunks
        self._outage_ends = 0.0
        self._outage_disconnects = False

    def start_outage(self, seconds: float, disconnect: bool = False) -> None:
        """Fails every worker request, including open polls, with 503 or a dropped connection.

        During an outage, a chunk is never accepted, and it gets its 503 before the connection
        closes. To drop a chunk with no answer at all, use a ChunkFault.
        """
        self._outage_ends = time.monotonic() + seconds
        self._outage_disconnects = disconnect
        self._queue.changes.announce()

    def routes(self, prefix: str) -> list[web.RouteDef]:
        return [
            web.get(prefix + "/job-take/{worker}", self._take),
            web.get(prefix + "/job-take-batch/{worker}", self._take_batch),
            web.get(prefix + "/job-stop/{worker}", self._stop),
            web.get(prefix + "/ping/{worker}", self._ping),
            web.post(prefix + "/job-stream/{worker}/{job}", self._stream),
            web.post(prefix + "/job-done/{worker}/{job}", self._done),
            web.post("/faults", self._set_faults),
        ]

    async def _take(self, request: web.Request) -> web.Response:
        jobs = await self._hand_out(request, 1)
        return web.json_response(jobs[0], dumps=self.dumps) if jobs else web.Response(status=204)

    async def _take_batch(self, request: web.Request) -> web.Response:
        size = request.query.get("batch_size", "")
        if not size.isdecimal():
            raise bodies.refusal("batch_size must be a whole number")
        jobs = await self._hand_out(request, int(size))
        return web.json_response(jobs, dumps=self.dumps) if jobs else web.Response(status=204)

    async def _hand_out(self, request: web.Request, count: int) -> list[dict[str, object]]:
        worker = request.match_info["worker"]
        self._queue.workers.add(worker)
        await self._long_poll(request, lambda: self._queue.waiting)
        return [{"id": job.id, "input": job.input} for job in self._queue.hand_out(worker, count)]

    async def _stop(self, request: web.Request) -> web.Response:
        worker, signals = request.match_info["worker"], self._queue.stop_signals
        await self._long_poll(request, lambda: worker in signals)
        if worker not in signals:
            return web.Response(status=204)
        return web.json_response({"jobsToStop": signals.pop(worker)})

    async def _ping(self, request: web.Request) -> web.Response:
        self._fail_in_outage(request)
        job_ids = request.query.get("job_id", "").split(",")
        self._queue.heartbeat(request.match_info["worker"], job_ids)
        return web.json_response({})

    async def _stream(self, request: web.Request) -> web.Response:
        job, body = await self._receive(request, bodies.CHUNK_LIMIT)
        fault = self.chunk_faults.popleft() if self.chunk_faults else None
        if _is_held(job, request) and (fault is None or fault.is_taken):
            self._queue.add_chunk(job, body.get("output"))
        if fault and fault.status is None and request.transport:
            request.transport.abort()
        return web.json_response({}, status=(fault and fault.status) or 200)

    async def _done(self, request: web.Request) -> web.Response:
        job, body = await self._receive(request, bodies.RESULT_LIMIT)
        if body.get("status") == Status.IN_PROGRESS:  # the SDK's progress_update
            if _is_held(job, request):
                job.result = {"output": body.get("output")}
            return web.json_response({})
        job.results_received += 1
        if _is_held(job, request):
            error = body.get("error")
            if error:
                text = error if isinstance(error, str) else json.dumps(error)
                self._queue.finish(job, Status.FAILED, error=text)
            else:
                self._queue.finish(job, Status.COMPLETED, output=body.get("output"))
        return web.json_response({})

    async def _set_faults(self, request: web.Request) -> web.Response:
        body = await bodies.read_object(request, bodies.CHUNK_LIMIT)
        if not body or body.keys() - {"latency_ms", "outage_ms"}:
            raise bodies.refusal("the fields are latency_ms and outage_ms; send one or both")
        seconds = {name: bodies.seconds_from_ms(value, name) for name, value in body.items()}
        self.latency = seconds.get("latency_ms", self.latency)
        if "outage_ms" in seconds:
            self.start_outage(seconds["outage_ms"])
        return web.json_response(body)

    async def _receive(self, request: web.Request, limit: int) -> tuple[Job, dict[str, object]]:
        body = await bodies.read_object(request, limit)
        if self.latency:
            self.posts_in_flight += 1
            try:
                await asyncio.sleep(self.latency)
            finally:
                self.posts_in_flight -= 1
        self._fail_in_outage(request)
        job = self._queue.jobs.get(request.match_info["job"])
        if job is None:
            raise bodies.refusal("no such job", web.HTTPNotFound)
        return job, body

    async def _long_poll(self, request: web.Request, condition: Callable[[], object]) -> None:
        await self._queue.changes.wait_until(
            lambda: condition() or self._is_down(), LONG_POLL_SECONDS
        )
        self._fail_in_outage(request)

    def _is_down(self) -> bool:
        return time.monotonic() < self._outage_ends

    def _fail_in_outage(self, request: web.Request) -> None:
        if self._is_down():
            refusal = bodies.refusal("outage", web.HTTPServiceUnavailable)
            if self._outage_disconnects:
                refusal.force_close()
                if request.transport and "/job-stream/" not in request.path:
                    request.transport.abort()
            raise refusal


def _is_held(job: Job, request: web.Request) -> bool:
    """Whether this worker still holds the job. If not, what it sends for the job is ignored."""
    return job.status is Status.IN_PROGRESS and job.worker_id == request.match_info["worker"]
