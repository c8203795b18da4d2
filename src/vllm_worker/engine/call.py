"""A call is one request to vLLM's ASGI app, made in this process and with no buffering."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from vllm_worker.engine.own_faults import our_bug_behind
from vllm_worker.errors import WorkerError, internal_error
from vllm_worker.privacy.tracebacks import safe_traceback

logger = logging.getLogger(__name__)

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]
Headers = Sequence[tuple[bytes, bytes]]

JSON_HEADERS: Headers = ((b"content-type", b"application/json"),)

# The loop holds tasks weakly, and an aborted call winds down after its caller has gone.
_running: set[asyncio.Task[None]] = set()

# This tells our code inside vLLM's app which call it is working for.
current_call: ContextVar["Call | None"] = ContextVar("current_call", default=None)


class Outgoing(Protocol):
    @property
    def method(self) -> str: ...
    @property
    def path(self) -> str: ...
    @property
    def query(self) -> str: ...
    @property
    def body(self) -> bytes: ...
    @property
    def has_tools(self) -> bool: ...
    @property
    def prompts(self) -> int: ...


class Reader(Protocol):
    def start(self, status: int, content_type: str, headers: Headers) -> None: ...
    def feed(self, chunk: bytes) -> None: ...
    def end(self) -> None: ...
    @property
    def overflowed(self) -> bool: ...


class Call:
    """Runs in a task of its own and feeds `reader`, so generation never waits for the caller."""

    def __init__(
        self,
        app: App,
        request: Outgoing,
        reader: Reader,
        headers: Headers = JSON_HEADERS,
        job: object = None,
    ) -> None:
        self.request = request
        self.job = job or self  # the calls of one job have one share of the engine
        self.first_token_at: float | None = None  # on the monotonic clock
        self.reached_engine = False
        self.finished = False
        self.error: BaseException | None = None
        self._reader = reader
        self._body: bytes | None = request.body
        self._news = asyncio.Event()
        self._hung_up = asyncio.Event()
        scope = {
            "type": "http",
            # From spec 2.4 on, Starlette no longer listens for a disconnect while it streams.
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "scheme": "http",
            "method": request.method,
            "path": request.path,
            "raw_path": request.path.encode(),
            "root_path": "",
            "query_string": request.query.encode(),
            "headers": [*headers, (b"content-length", b"%d" % len(request.body))],
            "server": ("localhost", 80),
            "client": ("127.0.0.1", 0),
        }
        task = self.task = asyncio.create_task(self._run(app, scope))
        _running.add(task)
        task.add_done_callback(_running.discard)

    async def wait_for_news(self) -> None:
        await self._news.wait()
        self._news.clear()

    async def wait_for_end(self, seconds: float) -> None:
        if seconds > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._hung_up.wait()

    def abort(self, error: BaseException | None = None) -> None:
        """Hang up as a client would. Cancelling the task would leave vLLM generating."""
        if not self.finished:
            self.error = error
            self._finish()

    def fail_if_our_bug(self, error: BaseException | None) -> None:
        bug = None if self.finished else our_bug_behind(error)
        if bug:
            self.abort(internal_error(bug))

    def _finish(self) -> None:
        self.finished = True
        self._hung_up.set()
        self._news.set()

    async def _run(self, app: App, scope: Message) -> None:
        current_call.set(self)
        try:
            await app(scope, self._receive, self._send)
        except WorkerError as error:
            self.abort(error)
        except Exception as error:
            self.fail_if_our_bug(error)
            if not self.error:  # the reader has got a 500 reply, or sees that the stream was cut
                logger.error("vLLM failed while serving a request\n%s", safe_traceback(error))
        finally:
            self._end()

    def _end(self) -> None:
        if not self.finished:
            self._reader.end()
            self._finish()

    async def _receive(self) -> Message:
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body, "more_body": False}
        await self._hung_up.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if self.finished:
            return
        if message["type"] == "http.response.start":
            headers = message.get("headers", ())
            content_type = dict(headers).get(b"content-type", b"")
            self._reader.start(message["status"], content_type.decode("latin-1"), headers)
            return
        self._reader.feed(message.get("body", b""))
        self._news.set()
        if not message.get("more_body"):
            self._end()
        elif self._reader.overflowed:
            self._finish()
