"""Gets one job's outputs and result to the platform: in order, at least once."""

import asyncio
import contextlib
import itertools
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from vllm_worker import awake
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.runpod_queue.sdk import Sdk

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 300.0
_LAST_TRY_SECONDS = 5.0  # for each post of a job that has already used its patience up
_FIRST_PAUSES, _PAUSE = (0.05, 0.25, 0.5), 1.0
_POST_SECONDS = 20.0
_SLOWEST_BYTES_PER_SECOND = 100_000
_SURELY_SMALL_ENOUGH = 1_000_000
_WORTH_RETRYING = frozenset({408, 425, 429})
_REFUSED = Code.RESULT_REFUSED


class Aggregate(Protocol):
    def add(self, output: Any, /) -> None: ...
    def outputs(self) -> list[Any]: ...


Outputs = AsyncGenerator[Any, None]
Post = Callable[[str, bytes], Awaitable[None]]


@dataclass(frozen=True)
class Result:
    """How a job ends whose result is not the sum of its stream."""

    output: Any
    error: str | None = None
    refresh_worker: bool = False

    def as_returned(self) -> Any:
        """What a handler under the SDK's own loop returns to the same effect."""
        extras = {"error": self.error, "refresh_worker": self.refresh_worker}
        extras = {key: value for key, value in extras.items() if value}
        return self.output | extras if extras else self.output


class Delivery:
    def __init__(
        self,
        sdk: Sdk,
        job_id: str,
        before_post: Callable[[bool], Awaitable[None]],
        refresh_worker: bool,
    ) -> None:
        self._sdk = sdk
        self._before_post = before_post
        self._job_id = job_id
        self._refresh_worker = refresh_worker
        self._patience = PATIENCE_SECONDS
        self._cause = "no answer"

    async def run(self, start: Callable[[], Outputs], aggregate: Aggregate) -> None:
        """End the job with its result or an error. Cancelling closes the outputs and sends none."""
        try:
            async with contextlib.aclosing(start()) as outputs:
                result = await self._stream(outputs, aggregate)
            if result is None:
                await self._finish(self._sdk.post_result, {"output": aggregate.outputs()})
                return
            self._refresh_worker |= result.refresh_worker
            body = {"output": result.output} | ({"error": result.error} if result.error else {})
            await self._finish(self._sdk.post_return_value, body)
        except WorkerError as error:
            await self._fail(error)
        except Exception as error:
            logger.exception("job %s hit an unexpected error", self._job_id)
            await self._fail(
                WorkerError(
                    Code.INTERNAL_ERROR,
                    f"The worker hit an unexpected {type(error).__name__}.",
                    "The worker's log has the traceback; please report it.",
                    Blame.REQUEST,
                )
            )

    async def _stream(self, outputs: Outputs, aggregate: Aggregate) -> Result | None:
        # The next output is asked for only after this one is accepted. That keeps their order,
        # holds one chunk per job through an outage, and lets the source merge what piles up.
        streams, result = True, None
        async for output in outputs:
            if isinstance(output, Result):
                result = output
                continue
            try:
                aggregate.add(output)
                if streams:
                    await self._send(self._sdk.post_chunk, {"output": output})
            except WorkerError as error:
                if error.code != _REFUSED:
                    await self._interrupt(outputs, error)
                    raise
                # Later chunks would leave a hole in the stream. The result still has them all.
                streams = False
        return result

    async def _interrupt(self, outputs: Outputs, error: WorkerError) -> None:
        """Let the source record the error, and pass on the event it has for stream readers."""
        with contextlib.suppress(WorkerError, StopAsyncIteration):
            await self._send(self._sdk.post_chunk, {"output": await outputs.athrow(error)})
            await anext(outputs)

    async def _fail(self, error: WorkerError) -> None:
        try:
            await self._finish(self._sdk.post_result, {"error": error.to_json()})
        except WorkerError as failure:
            logger.error("job %s: could not report %s: %s", self._job_id, error.code, failure)

    async def _finish(self, post: Post, body: dict[str, Any]) -> None:
        await self._send(post, body | {"stopPod": True} if self._refresh_worker else body)

    async def _send(self, post: Post, data: dict[str, Any]) -> None:
        # A lone surrogate has no UTF-8 form, and its backslash form is its JSON escape.
        text = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        body = text.encode("utf-8", "backslashreplace")
        await self._before_post("stopPod" in data)
        try:
            async with awake.timeout(self._patience):
                await self._retry(post, body)
        except TimeoutError:
            self._patience = _LAST_TRY_SECONDS
            message = f"The worker could not reach the platform for five minutes ({self._cause})."
            raise WorkerError(
                Code.DELIVERY_FAILED, message, "Send the job again.", Blame.HOST
            ) from None

    async def _retry(self, post: Post, body: bytes) -> None:
        for attempt, pause in enumerate(itertools.chain(_FIRST_PAUSES, itertools.repeat(_PAUSE))):
            try:
                # A connection that died unnoticed would otherwise use up all the patience.
                async with awake.timeout(_POST_SECONDS + len(body) / _SLOWEST_BYTES_PER_SECOND):
                    await post(self._job_id, body)
                return
            except Exception as error:
                cause = self._cause = describe_failure(error)
                status = getattr(error, "status", 0)
                if 400 <= status < 500 and status not in _WORTH_RETRYING:
                    logger.warning("job %s: %d bytes refused: %s", self._job_id, len(body), cause)
                    raise _refusal(len(body), cause) from None
                if attempt == 0:
                    logger.warning("job %s: delivery failed (%s); retrying", self._job_id, cause)
            await asyncio.sleep(pause)


def _refusal(size: int, cause: str) -> WorkerError:
    message = f"The platform refused {size:,} bytes of output with {cause}."
    if size < _SURELY_SMALL_ENOUGH:
        return WorkerError(_REFUSED, message, "Send the job again.", Blame.HOST)
    hint = "Ask for less in one job: fewer tokens, choices, inputs or logprobs."
    return WorkerError(_REFUSED, message, hint, Blame.REQUEST)


def describe_failure(error: Exception) -> str:
    """Not the error's own text: that holds the URL, whose query can carry a key."""
    status = getattr(error, "status", None)
    return f"HTTP {status}" if status else type(error).__name__
