"""vLLM's routes over HTTP, on the same path as jobs, with RunPod's /ping."""

import asyncio
import contextlib
import hmac
import itertools
from http import HTTPStatus

from vllm_worker.codes import Code
from vllm_worker.engine.call import Headers, Message, Receive, Send
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs import Output, Relay, parse_http
from vllm_worker.modes.http_lobby import error_body
from vllm_worker.running_job import JobEnded, RunningJob
from vllm_worker.worker import Worker

# RunPod's load balancer stops at 30 MB. This bounds memory where there is none in front.
_MAX_BODY_BYTES = 32 * 2**20
# These describe one connection or one encoding of the body, and vLLM is given another.
_NOT_FORWARDED = frozenset(
    {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"expect"}
    | {b"content-length", b"content-type", b"accept-encoding"}
)


class _Client:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._begun = False

    async def write(self, status: int, headers: Headers, body: Output) -> None:
        if not self._begun:
            self._begun = True
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        data = body.encode() if isinstance(body, str) else body
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def fail(self, error: WorkerError, job: RunningJob | None) -> None:
        relay = job.presenter if job else None
        if relay and (event := relay.error_output(error)) is not None:
            await self.write(relay.status, relay.headers, event)
            return
        headers = [(b"content-type", b"application/json")]
        await self.write(error.status, headers, error_body(error))

    async def close(self) -> None:
        if self._begun:
            await self._send({"type": "http.response.body"})


class HttpApp:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._numbers = itertools.count(1)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        client, job = _Client(send), None
        try:
            if scope["path"] not in ("/ping", self._worker.settings.health_check_path):
                with RunningJob(f"http-{next(self._numbers)}") as job:
                    await self._forward(scope, receive, client, job)
            elif self._worker.fault:
                raise self._worker.fault
            else:
                await client.write(HTTPStatus.OK, [], b"")
        except WorkerError as error:
            await client.fail(error, job)
        except JobEnded:
            return
        await client.close()

    async def _forward(
        self, scope: Message, receive: Receive, client: _Client, job: RunningJob
    ) -> None:
        worker = self._worker
        self._check_key(dict(scope["headers"]))
        job.limit_to(worker.settings.request_timeout)
        body = await job.guarded(_read_body(receive))
        query = scope["query_string"].decode("latin-1")
        request = parse_http(scope["method"], scope["path"], query, body, worker.context)
        relay = Relay(request, worker.context)
        listener = asyncio.create_task(_end_on_disconnect(receive, job))
        try:
            exchange = worker.exchange(job, relay, _forwarded(scope["headers"]))
            async with contextlib.aclosing(exchange) as outputs:
                async for output in outputs:
                    await client.write(relay.status, relay.headers, output)
        finally:
            listener.cancel()
        if relay.has_failed:
            job.outcome = f"http_{relay.status}"

    def _check_key(self, headers: dict[bytes, bytes]) -> None:
        if (key := self._worker.settings.api_key) is None:
            return
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offers = (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        if not any(hmac.compare_digest(o, key.get_secret_value().encode()) for o in offers):
            hint = "Send the worker's API_KEY as `Authorization: Bearer <key>` or `x-api-key`."
            raise WorkerError(
                Code.UNAUTHORIZED, "The API key is missing or wrong.", hint, Blame.REQUEST
            )


def _forwarded(headers: Headers) -> Headers:
    content_type = dict(headers).get(b"content-type", b"")
    if not content_type.startswith(b"multipart/"):
        content_type = b"application/json"  # curl -d labels JSON as a form
    kept = [(name, value) for name, value in headers if name not in _NOT_FORWARDED]
    return [*kept, (b"content-type", content_type)]


async def _read_body(receive: Receive) -> bytes:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise JobEnded
        body += message.get("body", b"")
        if len(body) > _MAX_BODY_BYTES:
            problem = f"The body is over {_MAX_BODY_BYTES} bytes."
            raise WorkerError(Code.LIMIT_EXCEEDED, problem, "Send less at once.", Blame.REQUEST)
        if not message.get("more_body"):
            return bytes(body)


async def _end_on_disconnect(receive: Receive, job: RunningJob) -> None:
    await receive()
    job.end(JobEnded())
