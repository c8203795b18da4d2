"""One job's posts. Its stream gets each chunk once and in order, or ends with an error event."""

import asyncio
import itertools
import json
import logging
from collections.abc import Awaitable, Callable, Mapping

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.runpod_queue.notices import NewNotice
from vllm_worker.runpod_queue.posts import Posts, describe_failure, may_have_arrived, was_refused
from vllm_worker.system import timers

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 300.0
_LAST_TRY_SECONDS = 5.0  # for each post of a job that has already used its patience up
_FIRST_PAUSES, _PAUSE = (0.05, 0.25, 0.5), 1.0
# Long, because giving a chunk up ends its stream, and TCP rides out a short break by itself.
_POST_SECONDS = 40.0
_SLOWEST_BYTES_PER_SECOND = 100_000
_SURELY_SMALL_ENOUGH = 1_000_000
_MOST_REFUSALS = 3
_READ_THE_RESULT = "Read the job's whole result from /status, or send the job again."

Post = Callable[[str, bytes], Awaitable[None]]


class _Unreachable(WorkerError):
    pass


class Sender:
    def __init__(
        self,
        posts: Posts,
        job_id: str,
        new_notice: NewNotice,
        before_post: Callable[[bool], Awaitable[None]] | None = None,
    ) -> None:
        self._posts, self._job_id = posts, job_id
        self._new_notice, self._before_post = new_notice, before_post
        self._patience = PATIENCE_SECONDS
        self._cause = "no answer"
        self._stream_has_ended = False
        self._outputs = 0
        self._untold: WorkerError | None = None

    async def stream(self, output: object) -> None:
        """Raises WorkerError if a chunk is lost and no error event could tell the reader so."""
        self._outputs += 1
        # After a lost chunk the stream gets nothing more, but the job's result is still whole.
        if not self._stream_has_ended:
            await self._post_chunk(output)
        if self._untold and self._outputs > 1:
            raise self._untold

    async def _post_chunk(self, output: object) -> None:
        try:
            await self._send(self._posts.chunk, {"output": output}, once=True)
        except _Unreachable:
            raise
        except WorkerError as error:
            logger.warning("job %s: its stream ends here: %s", self._job_id, error.message)
            told = error.copy(hint=_READ_THE_RESULT)
            notice = self._new_notice(output, told)
            if not await self.end_stream(notice.event):
                if notice.is_needed:
                    raise
                self._untold = error

    async def end_stream(self, event: object) -> bool:
        """Returns whether this error event arrived. Seeing it twice does a reader no harm."""
        if self._stream_has_ended:
            return False
        self._stream_has_ended = True
        try:
            await self._send(self._posts.chunk, {"output": event})
        except WorkerError:
            return False
        return True

    async def progress(self, body: bytes) -> None:
        await self._posts.return_value(self._job_id, body)

    async def finish(self, body: Mapping[str, object], *, is_stream: bool) -> None:
        await self._send(self._posts.result if is_stream else self._posts.return_value, body)

    async def fail(self, error: Exception, *, refresh_worker: bool) -> None:
        if not isinstance(error, WorkerError):
            logger.error("job %s hit an unexpected error", self._job_id, exc_info=error)
            message = f"The worker hit an unexpected {type(error).__name__}."
            hint = "The worker's log has the traceback; please report it."
            error = WorkerError(Code.INTERNAL_ERROR, message, hint, Blame.REQUEST)
        body = {"error": error.to_json()} | ({"stopPod": True} if refresh_worker else {})
        try:
            await self.finish(body, is_stream=True)
        except WorkerError as failure:
            logger.error("job %s: could not report %s: %s", self._job_id, error.code, failure)

    async def _send(self, post: Post, data: Mapping[str, object], *, once: bool = False) -> None:
        # A lone surrogate has no UTF-8 form, and its backslash form is its JSON escape.
        text = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        body = text.encode("utf-8", "backslashreplace")
        if self._before_post:
            await self._before_post("stopPod" in data)
        try:
            async with timers.timeout(self._patience):
                await self._retry(post, body, once)
        except TimeoutError:
            self._patience = _LAST_TRY_SECONDS
            message = f"The worker could not reach the platform for five minutes ({self._cause})."
            raise _Unreachable(
                Code.DELIVERY_FAILED, message, "Send the job again.", Blame.HOST
            ) from None

    async def _retry(self, post: Post, body: bytes, once: bool) -> None:
        refusals = 0
        for attempt, pause in enumerate(itertools.chain(_FIRST_PAUSES, itertools.repeat(_PAUSE))):
            try:
                # A connection that died unnoticed would otherwise use up all the patience.
                async with timers.timeout(_POST_SECONDS + len(body) / _SLOWEST_BYTES_PER_SECOND):
                    await post(self._job_id, body)
                return
            except Exception as error:
                cause = self._cause = describe_failure(error)
                if once and may_have_arrived(error):
                    raise _unconfirmed(cause) from None
                if was_refused(error):
                    refusals += 1
                    if refusals == _MOST_REFUSALS or len(body) >= _SURELY_SMALL_ENOUGH:
                        logger.warning(
                            "job %s: %d bytes refused: %s", self._job_id, len(body), cause
                        )
                        raise _refusal(len(body), cause) from None
                if attempt == 0:
                    logger.warning("job %s: delivery failed (%s); retrying", self._job_id, cause)
            await asyncio.sleep(pause)


def _unconfirmed(cause: str) -> WorkerError:
    message = f"The platform did not confirm a chunk ({cause}), so this stream may lack it."
    return WorkerError(Code.DELIVERY_FAILED, message, "Send the job again.", Blame.HOST)


def _refusal(size: int, cause: str) -> WorkerError:
    message = f"The platform refused {size:,} bytes of output with {cause}."
    if size < _SURELY_SMALL_ENOUGH:
        return WorkerError(Code.RESULT_REFUSED, message, "Send the job again.", Blame.HOST)
    hint = "Ask for less in one job: fewer tokens, choices, inputs or logprobs."
    return WorkerError(Code.RESULT_REFUSED, message, hint, Blame.REQUEST)
