"""Emulates RunPod's /openai/<path> routes: a request becomes a job, and its outputs the reply."""

import contextlib
import json
from typing import Any

from aiohttp import web

from vllm_worker.emulator import bodies
from vllm_worker.emulator.client_api import EXECUTION_TIMEOUT_MS
from vllm_worker.emulator.queue import Job, JobQueue, Status


class Gateway:
    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue

    def routes(self, prefix: str) -> list[web.RouteDef]:
        path = prefix + "/openai/{path:.+}"
        return [web.get(path, self._forward), web.post(path, self._forward)]

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        job_input: dict[str, Any] = {"openai_route": "/" + request.match_info["path"]}
        if request.query_string:
            job_input["openai_route"] += "?" + request.rel_url.raw_query_string
        if request.content_type == "multipart/form-data":
            job_input["openai_input"] = await bodies.read_form(request, bodies.RUNSYNC_LIMIT)
        elif request.body_exists:
            job_input["openai_input"] = await bodies.read_object(request, bodies.RUNSYNC_LIMIT)
        job = self._queue.submit(job_input, EXECUTION_TIMEOUT_MS / 1000)
        try:
            if job_input.get("openai_input", {}).get("stream") is True:
                return await _stream(request, job)
            await job.changes.wait_until(lambda: job.is_final, None)
            return _whole(job)
        finally:
            # If the caller hung up, the job is cancelled, because nobody else knows its id.
            self._queue.cancel(job)


def _whole(job: Job) -> web.Response:
    if job.status is not Status.COMPLETED:
        error = _error(job)
        # The header stops OpenAI's clients from repeating a request that cannot succeed.
        retry = "true" if error.get("retryable") else "false"
        return web.json_response({"error": error}, status=500, headers={"x-should-retry": retry})
    output = job.result.get("output")
    if not isinstance(output, list):
        return web.json_response(output)
    if all(isinstance(part, str) for part in output):
        return web.Response(body=_encode("".join(output)), content_type="text/plain")
    return web.json_response(output[0] if len(output) == 1 else output)


async def _stream(request: web.Request, job: Job) -> web.StreamResponse:
    await job.changes.wait_until(lambda: job.unread_chunks or job.is_final, None)
    if not job.unread_chunks:
        return _whole(job)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    hand_out = job.hand_outs

    def restarted() -> bool:
        return job.status is Status.IN_QUEUE or job.hand_outs != hand_out

    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        last = b""
        while not restarted() and (job.unread_chunks or not job.is_final):
            if job.unread_chunks:
                last = b"".join(_event(chunk) for chunk in job.drain())
                await response.write(last)
            await job.changes.wait_until(
                lambda: job.unread_chunks or job.is_final or restarted(), None
            )
        # The stream must end with an error here. A second run would repeat the text, and with no
        # error the cut text would look complete.
        if restarted():
            await response.write(_event({"error": {"message": "the worker vanished mid-stream"}}))
        elif job.status is not Status.COMPLETED and b'data: {"error"' not in last:
            await response.write(_event({"error": _error(job)}))
    return response


def _event(chunk: object) -> bytes:
    return _encode(chunk if isinstance(chunk, str) else f"data: {json.dumps(chunk)}\n\n")


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def _error(job: Job) -> dict[str, object]:
    text = str(job.result.get("error", f"the job ended as {job.status}"))
    with contextlib.suppress(ValueError):
        error = json.loads(text)
        if isinstance(error, dict):
            return error
    return {"message": text}
