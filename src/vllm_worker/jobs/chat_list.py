"""The replies to several chats, joined as vLLM joins those to a list of prompts."""

from typing import Any

import msgspec

from vllm_worker.errors import WorkerError
from vllm_worker.jobs import engine_errors, sse
from vllm_worker.jobs.request import JobContext, Json, Request

_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")
# A chat has these beside its choices, where a list of prompts has them in each choice.
_OF_THE_PROMPT = ("prompt_logprobs", "prompt_token_ids", "prompt_text")


class ChatReply:
    """What has come of one chat's reply."""

    overflowed = False

    def __init__(self) -> None:
        self.status, self.is_stream, self.has_ended, self.is_complete = 0, False, False, False
        self.unread = b""

    def start(self, status: int, content_type: str, headers: object) -> None:
        self.status, self.is_stream = status, content_type.startswith("text/event-stream")

    def feed(self, chunk: bytes) -> None:
        self.unread += chunk

    def end(self) -> None:
        self.has_ended = True


class ChatList:
    def __init__(self, request: Request, context: JobContext) -> None:
        self._choices_per_prompt, self._context = request.choices_per_prompt, context
        self._first: Json = {}
        self._choices: list[Json] = []
        self._usage: dict[int, Json] = {}

    def take(self, prompt: int, reply: ChatReply) -> bytes:
        """The events to pass on. A whole reply is kept until all have come."""
        passed = b""
        if reply.is_stream:
            events, _, reply.unread = reply.unread.rpartition(sse.END)
            reply.is_complete |= events.endswith(sse.DONE)
            passed = self._pass_on(prompt, events)
        elif reply.has_ended and reply.status:
            if reply.status != 200:
                raise self._failure(prompt, reply.status, reply.unread)
            self._choices += self._renumbered(prompt, reply.unread)["choices"]
            reply.is_complete = True
        if reply.has_ended and not reply.is_complete:
            raise engine_errors.cut_short()
        return passed

    def whole(self) -> bytes:
        choices = sorted(self._choices, key=lambda choice: choice["index"])
        return msgspec.json.encode(self._first | {"choices": choices, "usage": self._totals()})

    def _pass_on(self, prompt: int, events: bytes) -> bytes:
        """One chat's events, without those that would end the joined stream."""
        passed = []
        for data in map(sse.data_of, events.split(sse.END)):
            if data.startswith(b'{"error"'):
                raise self._failure(prompt, 200, data)
            if data.startswith(b"{") and (chunk := self._renumbered(prompt, data))["choices"]:
                passed.append(_event(chunk))
        return b"".join(passed)

    def last_events(self) -> bytes:
        totals = _event(self._first | {"choices": [], "usage": self._totals()})
        return (totals if self._usage else b"") + sse.DONE + sse.END

    def _renumbered(self, prompt: int, data: bytes) -> Json:
        reply: Json = msgspec.json.decode(data)
        self._first = self._first or reply
        reply["id"] = self._first["id"]
        if reply.get("usage"):
            self._usage[prompt] = reply["usage"]
        own = {name: reply.pop(name) for name in _OF_THE_PROMPT if reply.get(name) is not None}
        for choice in reply["choices"]:
            choice |= own
            choice["index"] += prompt * self._choices_per_prompt
        return reply

    def _totals(self) -> Json:
        return {name: sum(usage[name] for usage in self._usage.values()) for name in _COUNTS}

    def _failure(self, prompt: int, status: int, body: bytes) -> WorkerError:
        return engine_errors.from_reply(status, body, self._context).about(f"Prompt {prompt}")


def _event(chunk: Any) -> bytes:
    return b"data: " + msgspec.json.encode(chunk) + sse.END
