"""vLLM's routes over HTTP, behind the same limits as jobs, with RunPod's /ping."""

import asyncio
import hmac
import itertools
from http import HTTPStatus

from vllm_worker.boot.http_lobby import error_body
from vllm_worker.boot.job_log import JobLog
from vllm_worker.boot.worker import Worker
from vllm_worker.engine.call import Call, Message, Receive, Send
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs import parse_http

# RunPod's load balancer stops at 30 MB. This bounds memory where there is none in front.
_MAX_BODY_BYTES = 32 * 2**20
_MAX_UNSENT_BYTES = 64 * 2**20
_STATUS = {
    "unauthorized": HTTPStatus.UNAUTHORIZED,
    "unknown_route": HTTPStatus.NOT_FOUND,
    "route_not_allowed": HTTPStatus.FORBIDDEN,
    "method_not_allowed": HTTPStatus.METHOD_NOT_ALLOWED,
    "limit_exceeded": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "request_timeout": HTTPStatus.GATEWAY_TIMEOUT,
}


class _Reply:
    """What vLLM has sent and the client has yet to get."""

    def __init__(self) -> None:
        self.status = int(HTTPStatus.INTERNAL_SERVER_ERROR)
        self.content_type = ""
        self.unsent = bytearray()
        self.begun = False

    def start(self, status: int, content_type: str) -> None:
        self.status, self.content_type = status, content_type

    def feed(self, chunk: bytes) -> None:
        self.unsent += chunk

    def end(self) -> None:
        pass

    @property
    def overflowed(self) -> bool:
        return len(self.unsent) > _MAX_UNSENT_BYTES

    async def flush(self, send: Send, *, last: bool) -> None:
        if not self.begun:
            self.begun = True
            headers = [(b"content-type", self.content_type.encode())] if self.content_type else []
            await send({"type": "http.response.start", "status": self.status, "headers": headers})
        body, self.unsent = bytes(self.unsent), bytearray()
        await send({"type": "http.response.body", "body": body, "more_body": not last})

    async def fail(self, send: Send, error: WorkerError) -> None:
        if self.begun:
            self.unsent += b"data: " + error_body(error) + b"\n\n"
        else:
            ours = HTTPStatus.BAD_REQUEST
            default = ours if error.blame is Blame.REQUEST else HTTPStatus.SERVICE_UNAVAILABLE
            self.start(_STATUS.get(error.code, default), "application/json")
            self.unsent = bytearray(error_body(error))
        await self.flush(send, last=True)


class HttpApp:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._numbers = itertools.count(1)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        reply = _Reply()
        try:
            if scope["path"] == "/ping":
                if self._worker.fault:
                    raise self._worker.fault
                reply.start(HTTPStatus.OK, "")
                await reply.flush(send, last=True)
                return
            with JobLog(f"http-{next(self._numbers)}") as log:
                await self._forward(scope, receive, send, reply, log)
        except WorkerError as error:
            await reply.fail(send, error)

    async def _forward(
        self, scope: Message, receive: Receive, send: Send, reply: _Reply, log: JobLog
    ) -> None:
        headers = dict(scope["headers"])
        self._check_key(headers)
        body = await _read_body(receive)
        query = scope["query_string"].decode("latin-1")
        request = parse_http(scope["method"], scope["path"], query, body, self._worker.context)
        log.route = request.route
        content_type = headers.get(b"content-type", b"")
        if not content_type.startswith(b"multipart/"):
            content_type = b"application/json"  # curl -d labels JSON as a form
        with self._worker.calling(request, reply, [(b"content-type", content_type)]) as call:
            listener = asyncio.create_task(_abort_on_disconnect(receive, call, log))
            try:
                finished = False
                while not finished:
                    await call.wait_for_news()
                    finished = call.finished
                    if error := call.error or self._worker.engine_fault():
                        raise error
                    log.saw_output()
                    await reply.flush(send, last=finished)
            finally:
                listener.cancel()
        if reply.status >= HTTPStatus.BAD_REQUEST:
            log.outcome = log.outcome or f"http_{reply.status}"

    def _check_key(self, headers: dict[bytes, bytes]) -> None:
        if (key := self._worker.settings.api_key) is None:
            return
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offers = (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        if not any(hmac.compare_digest(o, key.get_secret_value().encode()) for o in offers):
            hint = "Send the worker's API_KEY as `Authorization: Bearer <key>` or `x-api-key`."
            raise WorkerError(
                "unauthorized", "The API key is missing or wrong.", hint, Blame.REQUEST
            )


async def _read_body(receive: Receive) -> bytes:
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        if len(body) > _MAX_BODY_BYTES:
            problem = f"The body is over {_MAX_BODY_BYTES} bytes."
            raise WorkerError("limit_exceeded", problem, "Send less at once.", Blame.REQUEST)
        if not message.get("more_body"):
            return bytes(body)


async def _abort_on_disconnect(receive: Receive, call: Call, log: JobLog) -> None:
    await receive()
    if not call.finished:
        log.outcome = "cancelled"
        call.abort()
