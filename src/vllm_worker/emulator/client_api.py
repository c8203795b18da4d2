"""The routes that RunPod's clients call, under /v2/<endpoint>."""

import logging

from aiohttp import web

from vllm_worker.emulator import bodies
from vllm_worker.emulator.queue import Job, JobQueue, Status
from vllm_worker.emulator.webhooks import checked_webhook

logger = logging.getLogger(__name__)

EXECUTION_TIMEOUT_MS = 600_000
RUNSYNC_WAIT_MS = 90_000
STREAM_WAIT_SECONDS = 1.0


class ClientApi:
    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue

    def routes(self, prefix: str) -> list[web.RouteDef]:
        return [
            web.post(prefix + "/run", self._run),
            web.post(prefix + "/runsync", self._runsync),
            web.get(prefix + "/status/{job}", self._status),
            web.post(prefix + "/status/{job}", self._status),
            web.get(prefix + "/status-sync/{job}", self._status_sync),
            web.post(prefix + "/status-sync/{job}", self._status_sync),
            web.get(prefix + "/stream/{job}", self._stream, allow_head=False),
            web.post(prefix + "/stream/{job}", self._stream),
            web.post(prefix + "/cancel/{job}", self._cancel),
            web.post(prefix + "/retry/{job}", self._retry),
            web.post(prefix + "/purge-queue", self._purge),
            web.get(prefix + "/health", self._health),
        ]

    async def _run(self, request: web.Request) -> web.Response:
        return _brief(await self._submit(request, bodies.RUN_LIMIT))

    async def _runsync(self, request: web.Request) -> web.Response:
        wait = bodies.seconds_from_ms(request.query.get("wait", RUNSYNC_WAIT_MS), "wait")
        job = await self._submit(request, bodies.RUNSYNC_LIMIT)
        await job.changes.wait_until(lambda: job.is_final, wait)
        return web.json_response(job.describe())

    async def _status(self, request: web.Request) -> web.Response:
        return web.json_response(self._find(request).describe())

    async def _status_sync(self, request: web.Request) -> web.Response:
        wait = bodies.seconds_from_ms(request.query.get("wait", RUNSYNC_WAIT_MS), "wait")
        job = self._find(request)
        await job.changes.wait_until(lambda: job.is_final, wait)
        return web.json_response(job.describe())

    async def _stream(self, request: web.Request) -> web.Response:
        job = self._find(request)
        await job.changes.wait_until(lambda: job.unread_chunks or job.is_final, STREAM_WAIT_SECONDS)
        stream = [{"output": output} for output in job.drain()]
        return web.json_response({"status": job.status, "stream": stream})

    async def _cancel(self, request: web.Request) -> web.Response:
        job = self._find(request)
        self._queue.cancel(job)
        return _brief(job)

    async def _retry(self, request: web.Request) -> web.Response:
        job = self._find(request)
        if job.status not in (Status.FAILED, Status.TIMED_OUT):
            raise bodies.refusal(f"only FAILED and TIMED_OUT jobs can be retried, not {job.status}")
        self._queue.retry(job)
        return _brief(job)

    async def _purge(self, request: web.Request) -> web.Response:
        return web.json_response({"removed": self._queue.purge(), "status": "completed"})

    async def _health(self, request: web.Request) -> web.Response:
        queue = self._queue
        busy = {job.worker_id for job in queue.running}
        jobs = {
            "completed": queue.totals[Status.COMPLETED],
            "failed": queue.totals[Status.FAILED] + queue.totals[Status.TIMED_OUT],
            "inProgress": len(queue.running),
            "inQueue": len(queue.waiting),
            "retried": queue.totals["retried"],
        }
        workers = {"idle": len(queue.workers - busy), "running": len(busy)}
        return web.json_response({"jobs": jobs, "workers": workers})

    async def _submit(self, request: web.Request, limit: int) -> Job:
        body = await bodies.read_object(request, limit)
        if "input" not in body:
            raise bodies.refusal('the body needs an "input" field, as in {"input": {...}}')
        policy = body.get("policy") or {}
        if not isinstance(policy, dict):
            raise bodies.refusal("policy must be a JSON object")
        timeout = bodies.seconds_from_ms(
            policy.get("executionTimeout", EXECUTION_TIMEOUT_MS), "policy.executionTimeout"
        )
        unused = (body.keys() - {"input", "policy", "webhook"}) | (
            policy.keys() - {"executionTimeout"}
        )
        if unused:
            logger.warning("the local endpoint does not act on %s", sorted(unused))
        return self._queue.submit(body["input"], timeout, checked_webhook(body.get("webhook")))

    def _find(self, request: web.Request) -> Job:
        job = self._queue.jobs.get(request.match_info["job"])
        if job is None:
            raise bodies.refusal("no such job; results are kept for 30 minutes", web.HTTPNotFound)
        return job


def _brief(job: Job) -> web.Response:
    return web.json_response({"id": job.id, "status": job.status})
