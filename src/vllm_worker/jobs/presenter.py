"""Turns the bytes of vLLM's reply into the job's outputs."""

import re

import msgspec

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs import engine_errors, size_limits, sse
from vllm_worker.jobs.event_stream import EventStream
from vllm_worker.jobs.request import (
    AUDIO,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    Headers,
    JobContext,
    Output,
    Request,
)
from vllm_worker.jobs.token_stream import MOST_HELD_BYTES, TokenStream
from vllm_worker.jobs.whole_reply import Usage, read_usage, whole_output

# JSON escaping at most triples the size of UTF-8. A batch of this size therefore fits in one chunk
# without being measured, even with the bytes that a native stream has held back.
_BATCH_BYTES = 250_000 - MOST_HELD_BYTES
_SLICE_CHARACTERS = size_limits.MAX_CHUNK_BYTES // len(r"\ud83d\ude00") - 1

# Generated text cannot match these. Each has an unescaped quote or line break, which a JSON string
# never has.
_ABORTED = b'"finish_reason":"abort"'
_FAILURES = (b'data: {"error"', b"event: error\n", b"event: response.failed\n", _ABORTED)
_DONE = re.compile(re.escape(sse.DONE + sse.END))
_LAST_EVENTS = {
    **dict.fromkeys((CHAT, COMPLETIONS, *AUDIO), _DONE),
    MESSAGES: re.compile(b"event: message_stop\n"),
    RESPONSES: re.compile(rb"event: response\.(completed|incomplete)\n"),
}


class Presenter:
    """Buffers vLLM's reply, and converts it when the consumer is ready for more.

    `start`, `feed` and `end` only store what they are given. `take` converts all that has arrived
    since its last call. After `end`, call `take` until it returns nothing or raises.
    """

    is_paced = True

    def __init__(self, request: Request, context: JobContext) -> None:
        self.request = request
        self._context = context
        self.status = 0
        self.headers: Headers = ()
        self._content_type = ""
        self._stream: TokenStream | EventStream | None = None
        self._awaited = _LAST_EVENTS.get(request.route)  # None once a stream is complete
        self._buffer = bytearray()
        self._bound = size_limits.MAX_RESULT_BYTES
        self._ended = False
        self._closed = False
        self._error: WorkerError | None = None
        self._whole_usage: Usage | None = None
        self.overflowed = False

    @property
    def usage(self) -> Usage | None:
        """Input and output tokens, as of the last `take`."""
        return self._stream.usage if self._stream else self._whole_usage

    @property
    def has_failed(self) -> bool:
        return self.status >= 400

    def start(self, status: int, content_type: str, headers: Headers = ()) -> None:
        self.status, self._content_type, self.headers = status, content_type, headers
        if status != 200 or not content_type.startswith("text/event-stream"):
            return
        self._bound = size_limits.MAX_BACKLOG_BYTES
        request, context = self.request, self._context
        if request.native and context.native_stream_format == "tokens":
            self._stream = TokenStream(request)
        else:
            self._stream = EventStream(request, request.native or context.raw_openai_output)

    def feed(self, chunk: bytes) -> None:
        if self.overflowed or len(self._buffer) + len(chunk) > self._bound:
            self.overflowed = True
        elif not self._closed:
            self._buffer += chunk

    def end(self) -> None:
        self._ended = True

    def take(self) -> list[Output]:
        """Returns the new outputs.

        For a failed reply, raises WorkerError once they are all taken.
        """
        outputs: list[Output] = []
        if not self._closed:
            try:
                if self._stream:
                    self._take_events(self._stream, outputs)
                else:
                    self._take_whole(outputs)
            except WorkerError as error:
                self._error = error
            if self._error or self._ended:
                self._closed = True
                self._buffer.clear()
                rest = self._stream.flush() if isinstance(self._stream, TokenStream) else None
                if rest:
                    outputs.append(rest)
        if self._error and not outputs:
            raise self._error
        return outputs

    def error_output(self, error: WorkerError) -> Output | None:
        """Returns the output that reports `error` in the stream, or None if there is no stream."""
        return self._stream.error_output(error) if self._stream else None

    def _take_whole(self, outputs: list[Output]) -> None:
        if self.overflowed:
            raise size_limits.result_too_large()
        if not self._ended:
            return
        if not self.status:
            raise engine_errors.cut_short()
        body = bytes(self._buffer)
        if self.status >= 300:
            raise engine_errors.from_reply(self.status, body, self._context)
        outputs.append(whole_output(body, self._content_type, self.request, self._context))
        self._whole_usage = read_usage(outputs[0])

    def _take_events(self, stream: TokenStream | EventStream, outputs: list[Output]) -> None:
        last = self._buffer.rfind(sse.END)
        if last >= 0:
            events = bytes(self._buffer[: last + len(sse.END)])
            del self._buffer[: len(events)]
            events, failure = self._until_failure(events)
            for batch in sse.batches(events, _BATCH_BYTES):
                outputs += _present(stream, batch)
            if failure:
                raise failure
            if self._awaited and self._awaited.search(events):
                self._awaited = None
        if self.overflowed:
            raise WorkerError(
                Code.STREAM_BACKLOG,
                f"Over {self._bound // 1_000_000} MB of this stream waited for the platform.",
                "Send the job again; fewer choices or logprobs make a lighter stream.",
                Blame.HOST,
            )
        if self._ended and (self._awaited or self._buffer.strip()):
            raise engine_errors.cut_short()

    def _until_failure(self, events: bytes) -> tuple[bytes, WorkerError | None]:
        """Returns the events before the first failure, and that failure.

        vLLM reports a failure as an event under status 200, and then ends the stream normally.
        """
        places = [place for place in map(events.find, _FAILURES) if place >= 0]
        if not places:
            return events, None
        sound, end, _ = events[: min(places)].rpartition(sse.END)
        sound += end
        event = events[len(sound) :].partition(sse.END)[0]
        if _ABORTED in event:
            return sound, engine_errors.cut_short()
        return sound, engine_errors.from_reply(200, sse.data_of(event), self._context)


def _present(stream: TokenStream | EventStream, batch: bytes) -> list[Output]:
    try:
        output = stream.present(batch)
    except (msgspec.DecodeError, ValueError, IndexError):
        raise engine_errors.cut_short() from None
    if output is None:
        return []
    if len(batch) <= _BATCH_BYTES or size_limits.fits_chunk(output):
        return [output]
    if not isinstance(output, str):
        raise size_limits.result_too_large("One event of the stream", size_limits.MAX_CHUNK_BYTES)
    # Clients join the strings, so an event that is too large for one chunk can be sent in slices.
    return [output[at : at + _SLICE_CHARACTERS] for at in range(0, len(output), _SLICE_CHARACTERS)]
