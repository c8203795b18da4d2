"""Converts OpenAI stream chunks into the `tokens` format of a native stream."""

from collections import defaultdict
from typing import Any

import msgspec

from vllm_worker.errors import WorkerError
from vllm_worker.jobs import sse
from vllm_worker.jobs.request import Json, Output, Request
from vllm_worker.jobs.whole_reply import Usage


# This runs once per token, so only the fields that are used get decoded.
class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[object] | None = None


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    logprobs: Json | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_text: str | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice]
    usage: _Usage | None = None
    prompt_token_ids: list[int] | None = None  # a chat has these two here, and not in its choice
    prompt_text: str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode

# Each output lists every choice, because clients find a choice by its position. With many choices,
# the stream's size would grow quadratically. So above this number, updates are held until there is
# about one for each further choice.
_FEW_CHOICES = 16
# Held updates are sent at once when they exceed this size, so that the output fits in one chunk.
MOST_HELD_BYTES = 120_000


def extend(choice: Json, name: str, more: Any) -> None:
    """Appends `more` to a field of a choice.

    The field is text, a list, a dict of lists (as logprobs are), or tool calls.
    """
    if name == "tool_calls":
        _extend_calls(choice.setdefault(name, []), more)
    elif isinstance(more, dict):
        table = choice.setdefault(name, {})
        for column, values in more.items():
            if values is not None:
                extend(table, column, values)
    elif isinstance(more, list):
        choice.setdefault(name, []).extend(more)
    else:
        choice[name] = choice.get(name, "") + more


def _extend_calls(calls: list[Json], fragments: list[Json]) -> None:
    """Merges fragments of tool calls. The first has the id and name, and each adds arguments."""
    for fragment in fragments:
        call = next((c for c in reversed(calls) if c["index"] == fragment.get("index")), None)
        if call is None:
            call = {"index": fragment.get("index"), "function": {"arguments": ""}}
            calls.append(call)
        function = fragment.get("function") or {}
        call["function"]["arguments"] += function.get("arguments") or ""
        if function.get("name"):
            call["function"]["name"] = function["name"]
        for name in ("id", "type"):
            if fragment.get(name):
                call.setdefault(name, fragment[name])


class TokenStream:
    def __init__(self, request: Request) -> None:
        self._choices_per_prompt = request.choices_per_prompt
        self._count = request.prompts * request.choices_per_prompt
        # vLLM counts for each choice by itself until its last chunk, which has the totals.
        self._prompt_tokens = [0] * request.prompts
        self._output_tokens = [0] * self._count
        self._finish_reasons: list[str | None] = [None] * self._count
        self._warnings = list(request.warnings)
        self._totals: Usage | None = None
        self._reported: Usage | None = None
        self._unsent: defaultdict[int, Json] = defaultdict(lambda: {"tokens": []})
        self._pieces = self._unsent_bytes = 0
        self._pieces_a_chunk = self._count - max(_FEW_CHOICES, self._choices_per_prompt)

    @property
    def usage(self) -> Usage:
        return self._totals or (sum(self._prompt_tokens), sum(self._output_tokens))

    def present(self, events: bytes) -> Output | None:
        for event in events.split(sse.END):
            if not event.startswith(b"data: {"):
                continue
            chunk = _decode(event[6:])
            usage = chunk.usage
            for choice in chunk.choices:
                if self._add(choice, chunk, self._unsent[choice.index]):
                    self._pieces += 1
                    if self._pieces_a_chunk > 1:
                        self._unsent_bytes += _size_of(choice, chunk, event)
                if usage is not None:
                    prompt = choice.index // self._choices_per_prompt
                    self._prompt_tokens[prompt] = usage.prompt_tokens
                    self._output_tokens[choice.index] = usage.completion_tokens
            if usage is not None and not chunk.choices:
                self._totals = (usage.prompt_tokens, usage.completion_tokens)
                self._pieces += self._totals != self._reported
        is_first = self._reported is None
        is_due = self._pieces >= self._pieces_a_chunk or self._unsent_bytes > MOST_HELD_BYTES
        return self.flush() if is_first or is_due else None

    def flush(self) -> Output | None:
        return self._output(unfinished=None) if self._pieces else None

    def error_output(self, error: WorkerError) -> Output:
        # Not "error": the SDK would take that output for the job's end and never stream it.
        return self._output(unfinished="error") | {"failure": error.to_dict()}

    def _add(self, choice: _Choice, chunk: _Chunk, merged: Json) -> bool:
        """Adds the choice's update to `merged`. Returns whether there was one."""
        has_update = False
        text = choice.text
        delta = choice.delta
        if delta is not None:
            text = delta.content
            if delta.reasoning:
                extend(merged, "reasoning", delta.reasoning)
                has_update = True
            if delta.tool_calls:
                extend(merged, "tool_calls", delta.tool_calls)
                has_update = True
        if text:
            merged["tokens"].append(text)
            has_update = True
        if choice.logprobs:
            extend(merged, "logprobs", choice.logprobs)
            has_update = True
        if choice.token_ids:
            extend(merged, "token_ids", choice.token_ids)
            has_update = True
        prompt_ids = choice.prompt_token_ids or chunk.prompt_token_ids
        if prompt_ids:
            merged["prompt_token_ids"] = prompt_ids
            has_update = True
        prompt_text = choice.prompt_text or chunk.prompt_text
        if prompt_text:
            merged["prompt_text"] = prompt_text
            has_update = True
        if choice.finish_reason:
            self._finish_reasons[choice.index] = choice.finish_reason
            has_update = True
        return has_update

    def _output(self, unfinished: str | None) -> Json:
        choices = [
            self._unsent[index] | {"finish_reason": reason or unfinished}
            for index, reason in enumerate(self._finish_reasons)
        ]
        self._unsent.clear()
        self._pieces = self._unsent_bytes = 0
        self._reported = usage = self.usage
        output: Json = {"choices": choices, "usage": {"input": usage[0], "output": usage[1]}}
        if self._warnings:
            output["warnings"], self._warnings = self._warnings, []
        return output


def _size_of(choice: _Choice, chunk: _Chunk, event: bytes) -> int:
    """Estimates what the choice adds to an output.

    The result is at least a third of its JSON size.
    """
    delta = choice.delta or _Delta()
    extras = (delta.reasoning, delta.tool_calls, choice.logprobs, choice.token_ids)
    prompts = (
        choice.prompt_token_ids,
        choice.prompt_text,
        chunk.prompt_token_ids,
        chunk.prompt_text,
    )
    if any(extras) or any(prompts):
        return len(event)
    return 4 * len(choice.text or delta.content or "") + 4
