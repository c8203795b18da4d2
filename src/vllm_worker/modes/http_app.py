"""vLLM's routes over HTTP, on the same path as jobs, with RunPod's /ping."""

import asyncio
import contextlib
import itertools
from http import HTTPStatus

from vllm_worker.codes import Code
from vllm_worker.engine.call import Headers, Message, Receive, Send
from vllm_worker.errors import Blame, WorkerError, internal_error
from vllm_worker.jobs import Output, Relay, parse_http
from vllm_worker.modes.http_access import for_anyone, refusal_of
from vllm_worker.modes.http_body import read_body
from vllm_worker.modes.http_lobby import error_body
from vllm_worker.serving.running_job import JobEnded, RunningJob
from vllm_worker.serving.tracing import trace_fields_in
from vllm_worker.serving.worker import Worker
from vllm_worker.system import timers

_LAST_WORDS_SECONDS = 5
_SECONDS_TO_FINISH_SENDING = 2
# These describe one connection or one encoding of the body, and vLLM is given another.
_NOT_FORWARDED = frozenset(
    {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"expect"}
    | {b"content-length", b"content-type", b"accept-encoding"}
)


class _Client:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._begun = False
        self.has_sent_all = False

    async def write(self, status: int, headers: Headers, body: Output) -> None:
        if not self._begun:
            self._begun = True
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        data = body.encode() if isinstance(body, str) else body
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def fail(self, error: WorkerError, job: RunningJob | None) -> None:
        relay = job.presenter if job else None
        event = relay.error_output(error) if relay else None
        if relay and event is not None:
            await self.write(relay.status, relay.headers, event)
            return
        headers = [(b"content-type", b"application/json")]
        if error.code in (Code.REQUEST_TIMEOUT, Code.HOST_FAULT) and not self.has_sent_all:
            headers.append((b"connection", b"close"))
        await self.write(error.status, headers, error_body(error))

    async def close(self) -> None:
        if self._begun:
            await self._send({"type": "http.response.body"})


class HttpApp:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._numbers = itertools.count(1)
        self._jobs: set[RunningJob] = set()
        self._still_sending: set[RunningJob] = set()

    async def drain(self) -> None:
        """Returns when the running requests have ended. It refuses those still uploading."""
        await asyncio.sleep(_SECONDS_TO_FINISH_SENDING)
        stopping = WorkerError(
            Code.HOST_FAULT, "The worker is stopping.", "Send it again.", Blame.HOST
        )
        while self._jobs:
            for job in self._still_sending:
                job.end(stopping)
            await asyncio.sleep(0.1)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        client, job, failure = _Client(send), None, None
        settings = self._worker.settings
        headers = {n.decode("latin-1"): value.decode("latin-1") for n, value in scope["headers"]}
        refusal = refusal_of(headers, settings)
        try:
            if scope["path"] in ("/ping", "/health", settings.health_check_path):
                self._check_health(is_let_in=refusal is None)
                await client.write(HTTPStatus.OK, [], b"")
            else:
                with RunningJob(f"http-{next(self._numbers)}") as job:
                    if refusal:
                        raise refusal
                    job.continue_trace(trace_fields_in(headers))
                    self._jobs.add(job)
                    await self._forward(scope, receive, client, job)
        except WorkerError as error:
            failure = error
        except JobEnded:
            return
        except Exception as error:
            failure = internal_error(error)
        finally:
            self._jobs.discard(job)
        with contextlib.suppress(TimeoutError):  # the client has stopped reading
            async with timers.timeout(_LAST_WORDS_SECONDS if failure else None):
                if failure:
                    await client.fail(failure, job)
                await client.close()

    async def _forward(
        self, scope: Message, receive: Receive, client: _Client, job: RunningJob
    ) -> None:
        worker = self._worker
        job.time_out_after(worker.settings.request_timeout)
        self._still_sending.add(job)
        try:
            body = await job.guarded(read_body(receive, scope["headers"], worker.context.limits))
        finally:
            self._still_sending.remove(job)
        client.has_sent_all = True
        query = scope["query_string"].decode("latin-1")
        request = parse_http(scope["method"], scope["path"], query, body, worker.context)
        relay = Relay(request, worker.context)
        listener = asyncio.create_task(_end_on_disconnect(receive, job))
        try:
            exchange = worker.exchange(job, relay, _forwarded(scope["headers"]))
            async with contextlib.aclosing(exchange) as outputs:
                async for output in outputs:
                    await job.guarded(client.write(relay.status, relay.headers, output))
        finally:
            listener.cancel()
        if relay.has_failed:
            job.outcome = f"http_{relay.status}"

    def _check_health(self, *, is_let_in: bool) -> None:
        """Open to all, since a probe has no key."""
        try:
            self._worker.check_health()
        except WorkerError as error:
            raise (error if is_let_in else for_anyone(error)) from None


def _forwarded(headers: Headers) -> Headers:
    content_type = dict(headers).get(b"content-type", b"")
    if not content_type.startswith(b"multipart/"):
        content_type = b"application/json"  # curl -d labels JSON as a form
    kept = [(name, value) for name, value in headers if name not in _NOT_FORWARDED]
    return [*kept, (b"content-type", content_type)]


async def _end_on_disconnect(receive: Receive, job: RunningJob) -> None:
    await receive()
    job.end(JobEnded())
