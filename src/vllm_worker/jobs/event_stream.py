"""Passes a stream on as vLLM wrote it: as SSE text, or as objects if RAW_OPENAI_OUTPUT is off."""

import json

import msgspec

from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs import sse
from vllm_worker.jobs.request import MESSAGES, RESPONSES, Json, Output, Request
from vllm_worker.jobs.whole_reply import Usage, read_usage

# Bare quotes cannot occur inside a JSON string, so generated text never matches.
_USAGE = b'"usage":{'
_DATA = b"data: {"


class EventStream:
    def __init__(self, request: Request, as_text: bool) -> None:
        self._route = request.route
        self._hide_usage = request.hide_usage
        self._as_text = as_text
        self._warnings = request.warnings
        self.usage: Usage | None = None

    def present(self, events: bytes) -> Output | None:
        if self._warnings and _DATA in events:
            addition = b'"warnings":%s,' % msgspec.json.encode(self._warnings)
            events, self._warnings = events.replace(_DATA, _DATA + addition, 1), ()
        if _USAGE in events:
            events = b"".join(map(self._note_usage, events.split(sse.END)[:-1]))
        if self._as_text:
            return events.decode(errors="replace") or None
        payloads = map(sse.data_of, events.split(sse.END))
        return [msgspec.json.decode(data) for data in payloads if data.startswith(b"{")] or None

    def error_output(self, error: WorkerError) -> Output:
        """Returns an error event in the form that makes the API's official client raise."""
        kind = "invalid_request_error" if error.blame is Blame.REQUEST else "api_error"
        event: Json = {"error": {"type": kind, **error.to_dict()}}
        name = ""
        if self._route in (MESSAGES, RESPONSES):
            name = "event: error\n"
            event |= {"type": "error", "code": error.code, "message": error.message}
        return f"{name}data: {json.dumps(event)}\n\n" if self._as_text else [event]

    def _note_usage(self, event: bytes) -> bytes:
        if _USAGE in event:
            data = msgspec.json.decode(sse.data_of(event))
            usage = read_usage(data.get("response") or data.get("message") or data)
            if usage is not None:
                # Anthropic's last event may leave the input count out.
                self.usage = (usage[0] or (self.usage or usage)[0], usage[1])
            if data.get("choices"):
                self._hide_usage = False  # the server is set to send usage with every chunk
            elif self._hide_usage:
                return b""
        return event + sse.END
