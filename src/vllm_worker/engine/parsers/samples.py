"""What a model would write for a known reply, taken from its chat template."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

QUESTION = "Which coat do I need"
ANSWER = "Take the warm one."
THOUGHT = "It may well snow."
FUNCTION = "get_forecast"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": FUNCTION,
            "description": "The weather to come.",
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "Where."},
                    "days": {"type": "integer", "description": "How long."},
                },
            },
        },
    }
]
Call = tuple[str, dict[str, Any]]
_GIVEN: tuple[dict[str, Any], ...] = (
    {"city": "New York", "days": 37},
    {"city": "Oslo", "days": 12},
)
# Some templates drop the quotes or commas that their models write, so simpler calls come next.
ARGUMENT_SETS = (("city", "days"), ("city",), ("days",))

# Mistral's templates take only nine characters. Kimi's write the id where others write the name.
_CALL_IDS = ("call0000{number}", "functions.{name}:{number}")
_RESULT = "Snow all week"
_UNFINISHED_MARK = re.compile(r"[<\[][^>\]]*$")


@dataclass(frozen=True)
class Sample:
    prompt: str
    output: str
    tools: bool
    arguments: Mapping[str, Any]  # the template's


def calls_with(names: Sequence[str], count: int) -> list[Call]:
    return [(FUNCTION, {name: given[name] for name in names}) for given in _GIVEN[:count]]


class Sampler:
    def __init__(
        self,
        tokenizer: Any,
        template: str | None,
        arguments: Mapping[str, Any],
        stops: Sequence[str],
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._arguments, self._stops = arguments, stops
        self.source = template or str(getattr(tokenizer, "chat_template", ""))

    def answer(self, *, tools: bool = False, **arguments: Any) -> Sample | None:
        if sample := self._sample({"content": ANSWER}, tools, arguments, must_hold=[ANSWER]):
            return sample
        # Some templates can ask a question, but fail on any reply.
        given = {**self._arguments, **arguments}
        options = {**given, "tools": TOOLS if tools else None}
        prompt = self._render([{"role": "user", "content": QUESTION}], False, options, asks=True)
        return Sample(prompt, ANSWER, tools, given) if QUESTION in prompt else None

    def calls(self, calls: list[Call]) -> Sample | None:
        *_, last_value = calls[-1][1].values()
        # vLLM gives templates the arguments as an object, but some were written for text.
        for call_id, as_text, content in itertools.product(_CALL_IDS, (False, True), ("", None)):
            made = [
                {
                    "id": call_id.format(name=name, number=number),
                    "type": "function",
                    "function": {
                        "name": name,
                        "arguments": json.dumps(given) if as_text else given,
                    },
                }
                for number, (name, given) in enumerate(calls)
            ]
            reply = {"content": content, "tool_calls": made}
            if sample := self._sample(reply, True, {}, must_hold=[FUNCTION, str(last_value)]):
                return sample
        return None

    def thought(self, arguments: Mapping[str, Any]) -> Sample | None:
        fields = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), THOUGHT)
        return self._sample({"content": ANSWER, **fields}, False, arguments, must_hold=[THOUGHT])

    def _sample(
        self, reply: dict[str, Any], tools: bool, more: Mapping[str, Any], must_hold: list[str]
    ) -> Sample | None:
        arguments = {**self._arguments, **more}
        for prompt, whole, plain in self._renderings(reply, tools, arguments):
            output = _after(prompt, whole)
            lead, _, turn_end = _after(prompt, plain).partition(ANSWER)
            if "tool_calls" in reply:  # such as an empty thought, which is no part of the call
                output = output.removeprefix(lead)
            output = output.partition(_RESULT)[0]
            for stop in filter(None, (turn_end.strip(), *self._stops)):
                output = output.partition(stop)[0]
            if all(text in output for text in must_hold):
                return Sample(prompt, output.rstrip(), tools, arguments)
        return None

    def _renderings(
        self, reply: dict[str, Any], tools: bool, arguments: Mapping[str, Any]
    ) -> Iterator[tuple[str, str, str]]:
        """The prompt, the chat with this reply, and with a plain one, in each form that renders."""
        options = {**arguments, "tools": TOOLS if tools else None}
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": _RESULT}
            for call in reply.get("tool_calls", ())
        ]
        question = {"role": "user", "content": QUESTION}
        replied = [question, {"role": "assistant", **reply}]
        plainly = [question, {"role": "assistant", "content": ANSWER}]
        for parts in (False, True):
            prompt = self._render([question], parts, options, asks=True)
            plain = self._render(plainly, parts, options)
            for chat in (replied, [*replied, *results]):
                if QUESTION in prompt and (whole := self._render(chat, parts, options)):
                    yield prompt, whole, plain

    def _render(
        self, chat: list[Any], parts: bool, options: Mapping[str, Any], *, asks: bool = False
    ) -> str:
        if parts:
            chat = [m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in chat]
        if self._template:
            options = {**options, "chat_template": self._template}
        try:
            rendered = self._tokenizer.apply_chat_template(
                json.loads(json.dumps(chat)), add_generation_prompt=asks, tokenize=False, **options
            )
        except Exception:  # a template may refuse in any way
            return ""
        if isinstance(rendered, str):
            return rendered
        return str(self._tokenizer.decode(rendered, skip_special_tokens=False))


def _after(prompt: str, whole: str) -> str:
    """What follows the prompt. Its end may differ in a finished chat, as by an opened thought."""
    asked, said = prompt.rpartition(QUESTION)[2], whole.rpartition(QUESTION)[2]
    shared = os.path.commonprefix([asked, said])
    if shared != asked:
        shared = _UNFINISHED_MARK.sub("", shared)
    return said[len(shared) :]
