"""Joins the replies to several chats into one, as vLLM does for a list of plain prompts."""

from dataclasses import replace
from typing import Any

import msgspec

from vllm_worker.jobs import size_limits, sse
from vllm_worker.jobs.presenter import Presenter
from vllm_worker.jobs.request import JobContext, Json, Request

_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")
# A chat reply has these fields at its top level. A reply to a list of prompts has them in each
# choice.
_OF_THE_PROMPT = ("prompt_logprobs", "prompt_token_ids", "prompt_text")


class ChatList(Presenter):
    """Collects the outputs of one request for each prompt, and presents them as one reply."""

    def __init__(self, request: Request, context: JobContext) -> None:
        super().__init__(request, context)
        self._first: Json = {}
        self._choices: list[Json] = []
        self._size = 0
        self._counts: dict[int, Json] = {}
        self._unread: dict[int, bytes] = {}

    def request_of(self, prompt: int) -> Request:
        """Returns the request for one prompt.

        It is not native, so its outputs are in OpenAI's format.
        """
        whole = self.request
        return replace(
            whole,
            body=whole.chats[prompt],
            chats=(),
            prompts=1,
            messages=whole.messages + 1,
            values=whole.values - whole.prompts,
            native=False,
            hide_usage=False,
            warnings=(),
        )

    def add(self, prompt: int, output: Any) -> None:
        if isinstance(output, dict):
            self._size += len(msgspec.json.encode(output["choices"]))
            self._choices += self._renumbered(prompt, output)["choices"]
            if self._size > size_limits.MAX_RESULT_BYTES:
                raise size_limits.result_too_large()
            return
        if not self.status:
            self.start(200, "text/event-stream")
        for chunk in self._chunks_in(prompt, output) if isinstance(output, str) else output:
            if self._renumbered(prompt, chunk)["choices"]:
                self.feed(_event(chunk))

    def finish(self) -> None:
        usage = {name: sum(one[name] for one in self._counts.values()) for name in _COUNTS}
        if self.status:
            if self._counts:
                self.feed(_event(self._first | {"choices": [], "usage": usage}))
            self.feed(sse.DONE + sse.END)
        else:
            choices = sorted(self._choices, key=lambda choice: choice["index"])
            self.start(200, "application/json")
            self.feed(msgspec.json.encode(self._first | {"choices": choices, "usage": usage}))
        self.end()

    def _chunks_in(self, prompt: int, text: str) -> list[Json]:
        """Parses SSE text. A very large event comes in slices, so an unfinished one is kept."""
        unread = self._unread.get(prompt, b"") + text.encode()
        *events, self._unread[prompt] = unread.split(sse.END)
        payloads = map(sse.data_of, events)
        return [msgspec.json.decode(data) for data in payloads if data.startswith(b"{")]

    def _renumbered(self, prompt: int, reply: Json) -> Json:
        self._first = self._first or reply
        reply["id"] = self._first["id"]
        if reply.get("usage"):
            self._counts[prompt] = reply["usage"]
        own = {name: reply.pop(name) for name in _OF_THE_PROMPT if reply.get(name) is not None}
        for choice in reply["choices"]:
            choice |= own
            choice["index"] += prompt * self.request.choices_per_prompt
        return reply


def _event(chunk: Json) -> bytes:
    return b"data: " + msgspec.json.encode(chunk) + sse.END
