"""What a model would write for a known reply, taken from its chat template."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

QUESTION = "Which coat do I need"
ANSWER = "Take the warm one."
THOUGHT = "It may well snow."
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_forecast",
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

THINKING = {"enable_thinking": True, "thinking": True}
NOT_THINKING = dict.fromkeys(THINKING, False)

_RESULT = "Snow all week"
_UNFINISHED_MARK = re.compile(r"[<\[][^>\]]*$")
_THINKING_MARK = re.compile(r"</([\w:]*think\w*)>|\[/(THINK)\]")


@dataclass(frozen=True)
class Sample:
    prompt: str
    output: str
    tools: bool
    arguments: Mapping[str, Any]  # the template's


def calls_with(names: Sequence[str], count: int) -> list[Call]:
    return [("get_forecast", {name: given[name] for name in names}) for given in _GIVEN[:count]]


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

    def answer(self, *, tools: bool = False, **arguments: Any) -> Sample | None:
        return self._sample({"content": ANSWER}, tools, arguments, must_hold=ANSWER)

    def calls(self, calls: list[Call]) -> Sample | None:
        *_, last_value = calls[-1][1].values()
        # vLLM gives templates the arguments as an object, but some were written for text.
        for as_text in (False, True):
            made = [
                {
                    "id": f"call0000{number}",
                    "type": "function",
                    "function": {
                        "name": name,
                        "arguments": json.dumps(given) if as_text else given,
                    },
                }
                for number, (name, given) in enumerate(calls)
            ]
            for content in ("", None):
                reply = {"content": content, "tool_calls": made}
                if sample := self._sample(reply, True, {}, must_hold=last_value):
                    return sample
        return None

    def reasoning(self, template_text: str) -> Sample | None:
        usual, thinking = self.answer(), self.answer(**THINKING)
        # A parser must not need a switch that the template does not.
        on = THINKING if usual and thinking and usual.prompt != thinking.prompt else {}
        fields = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), THOUGHT)
        if sample := self._sample({"content": ANSWER, **fields}, False, on, must_hold=THOUGHT):
            return sample
        # Many templates only strip earlier thoughts, and so still show the marks around them.
        mark, plain = _THINKING_MARK.search(template_text), self.answer(**on)
        if not (mark and plain):
            return None
        opening = mark[0].replace("/", "")
        lead = "" if plain.prompt.rstrip().endswith(opening) else opening
        return Sample(plain.prompt, f"{lead}{THOUGHT}{mark[0]}{ANSWER}", False, plain.arguments)

    def _sample(
        self, reply: dict[str, Any], tools: bool, more: Mapping[str, Any], must_hold: object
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
            if str(must_hold) in output:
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
