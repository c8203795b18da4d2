"""One job, from its arrival to its log line. When it ends, its requests to the engine are aborted.

Of the caller's text, the log gets only the job's id, its `user`, and the names of its model and of
ignored fields.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Self, TypeVar

from vllm_worker.codes import Code
from vllm_worker.engine.call import Call, Headers
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs import Output, Presenter, Request
from vllm_worker.limits import JobLimits, Room
from vllm_worker.serving import tracing
from vllm_worker.serving.usage import Usage
from vllm_worker.system import timers

if TYPE_CHECKING:
    from opentelemetry.trace import Span

logger = logging.getLogger(__name__)
T = TypeVar("T")
_MOST_WARNINGS = 20
# Enough to fill an engine, and few enough that light ones take little memory.
CALLS_AT_ONCE = 512


class JobEnded(asyncio.CancelledError):
    """What a request ends with when the job that made it is over."""


class RunningJob:
    def __init__(self, job_id: object, *, logged: bool = True) -> None:
        self.route: str | None = None
        self.outcome: str | None = None
        self.ending: WorkerError | JobEnded | None = None
        # The engine's latest output, and the presenter that it came from.
        self.last_output: object = None
        self.presenter: Presenter | None = None
        self._id, self._logged = job_id, logged
        self._started = time.monotonic()
        self._first_token_at: float | None = None
        self._first_output_at: float | None = None
        self._calls: dict[Call, Presenter] = {}
        self.usage = Usage()
        self._span: Span | None = None
        self._trace: Mapping[str, str] = {}
        self._timer: timers.Timer | None = None
        self._warned: set[str] = set()
        self._guards: set[asyncio.Timeout] = set()
        self._room: Room | None = None
        self._reading = asyncio.Lock()
        self._has_read = False

    def time_out_after(self, seconds: float | None) -> None:
        if seconds:
            self._timer = timers.Timer(seconds, lambda: self._expire(seconds))

    def continue_trace(self, parent: Mapping[str, str]) -> None:
        """`parent` has the caller's trace headers, if any."""
        self._trace = parent
        if tracing.spans:
            seconds = time.monotonic() - self._started
            self._span, self._trace = tracing.spans.begin_job(seconds, parent)

    def with_trace(self, headers: Headers) -> Headers:
        """Headers that put vLLM's own spans below this job's."""
        if not self._trace:
            return headers
        ours = {name.encode(): value.encode() for name, value in self._trace.items()}
        return [*((name, value) for name, value in headers if name not in ours), *ours.items()]

    async def guarded(self, step: Awaitable[T]) -> T:
        """Awaits something other than the engine, and stops waiting if the job is ended."""
        guard = asyncio.timeout(0 if self.ending else None)
        try:
            async with guard:
                self._guards.add(guard)
                return await step
        except TimeoutError:
            if self.ending and guard.expired():
                raise self.ending from None
            raise
        finally:
            self._guards.discard(guard)

    async def admit(self, read: Callable[[], Request], limits: JobLimits) -> Request:
        """Waits until the request fits beside the job's others. `release` gives its room back.

        Requests are read one at a time, so those that wait their turn hold no copy of their input.
        """
        self._room = self._room or Room(
            calls=CALLS_AT_ONCE,
            bytes=limits.max_job_bytes,
            values=limits.max_job_values,
            messages=limits.max_job_messages,
            sequences=limits.max_job_sequences,
        )
        async with self._reading:
            if self._has_read:
                await asyncio.sleep(0)  # lets other jobs in between this one's requests
            self._has_read = True
            if self.ending:
                raise self.ending
            request = read()
            if not request.chats:  # each of those is admitted by itself
                entering = self._room.enter(
                    id(request),
                    calls=1,
                    bytes=len(request.body),
                    values=request.values,
                    messages=request.messages,
                    sequences=request.prompts * request.choices_per_prompt,
                )
                await self.guarded(entering)
            return request

    def release(self, request: Request) -> None:
        if self._room:
            self._room.leave(id(request))

    def end(self, reason: WorkerError | JobEnded) -> None:
        self.ending = self.ending or reason
        for call in self._calls:
            call.abort(self.ending)
        for guard in self._guards:
            if not guard.expired():
                guard.reschedule(0)

    @contextlib.contextmanager
    def holding(self, call: Call, presenter: Presenter) -> Iterator[None]:
        """Ties a call to this job: it is aborted if the job ends, and its tokens are counted."""
        self._calls[call] = presenter
        try:
            yield
        finally:
            call.abort()
            self._count(call, self._calls.pop(call))

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(warning)
                logger.warning("%s", warning)

    def saw(self, output: Output, presenter: Presenter | None) -> None:
        """Notes an output that goes to the job's reader."""
        self.last_output, self.presenter = output, presenter
        self._first_output_at = self._first_output_at or time.monotonic()

    def _expire(self, seconds: float) -> None:
        message = f"The request was still running after {seconds:g} s."
        hint = "Ask for fewer tokens, or raise REQUEST_TIMEOUT."
        self.end(WorkerError(Code.REQUEST_TIMEOUT, message, hint, Blame.REQUEST))

    def _count(self, call: Call, presenter: Presenter) -> None:
        at, request = call.first_token_at, presenter.request
        if at:
            self._first_token_at = min(at, self._first_token_at or at)
        # A name that vLLM has not taken is only the caller's text.
        model = request.model if call.reached_engine or presenter.usage else None
        self.usage.add(model, request.user, presenter.usage)

    def _ms_until(self, moment: float | None) -> float | None:
        return round((moment - self._started) * 1000, 1) if moment else None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._timer:
            self._timer.cancel()
        self.end(JobEnded())
        for call, presenter in self._calls.items():
            self._count(call, presenter)
        if isinstance(error, WorkerError):
            self.outcome = error.code
        ending = Code.INTERNAL_ERROR if isinstance(error, Exception) else "cancelled"
        self.outcome = self.outcome or (ending if error else "completed")
        line = {
            "id": self._id,
            "route": self.route,
            **self.usage.summary(),
            "first_token_ms": self._ms_until(self._first_token_at or self._first_output_at),
            "total_ms": self._ms_until(time.monotonic()),
            "outcome": self.outcome,
        }
        if self._logged:
            logger.info("job %s", json.dumps(line))
        if tracing.spans and self._span is None:
            self.continue_trace({})
        if tracing.spans and self._span:
            tracing.spans.end_job(self._span, line)
