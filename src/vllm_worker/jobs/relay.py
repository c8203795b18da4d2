"""Passes vLLM's reply on to an HTTP client.

The bytes are vLLM's own, except that a failure in a stream is reported as a WorkerError.
"""

from dataclasses import replace
from typing import Any

import msgspec

from vllm_worker.jobs import engine_errors
from vllm_worker.jobs.presenter import Presenter
from vllm_worker.jobs.request import Headers, JobContext, Output, Request
from vllm_worker.jobs.whole_reply import read_usage

_MAX_UNSENT_BYTES = 64 * 2**20


class _Counted(msgspec.Struct):
    usage: Any = None


class Relay(Presenter):
    is_paced = False  # writing to a socket costs little

    def __init__(self, request: Request, context: JobContext) -> None:
        super().__init__(request, replace(context, raw_openai_output=True))

    def start(self, status: int, content_type: str, headers: Headers = ()) -> None:
        super().start(status, content_type, headers)
        self._bound = _MAX_UNSENT_BYTES

    def feed(self, chunk: bytes) -> None:
        if self._stream:
            super().feed(chunk)
        else:
            self._buffer += chunk

    def _take_whole(self, outputs: list[Output]) -> None:
        if not self._ended:
            return
        if not self.status:
            raise engine_errors.cut_short()
        body = bytes(self._buffer)
        if self.has_failed and engine_errors.NO_TOOL_PARSER.encode() in body:
            raise engine_errors.from_reply(self.status, body, self._context)  # our error says why
        outputs.append(body)
        try:
            self._whole_usage = read_usage(
                {"usage": msgspec.json.decode(body, type=_Counted).usage}
            )
        except msgspec.DecodeError:
            self._whole_usage = None  # text, or binary embeddings
