"""How a chat template opens and ends the model's turn, learnt by giving it sample chats."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
# Takes a chat, and whether to ask for a reply. Gives "" if the template refuses the chat.
Render = Callable[[list[Message], bool], str]

QUESTION, _ANSWER, _NEXT, _THOUGHT = "Which coat", "The warm one", "And my hat", "It may snow"
_TOOL = "get_forecast"
_ASKED: Message = {"role": "user", "content": QUESTION}
_ANSWERED: Message = {"role": "assistant", "content": _ANSWER}
_WRITTEN_MARK = r"<[^<>\s]{2,40}>"
_THINKING_MARK = re.compile(r"[<\[]/?[\w:]*think", re.IGNORECASE)


@dataclass(frozen=True)
class Vocabulary:
    marks: Mapping[str, int]  # the tokenizer's added tokens
    stops: Collection[str]  # those at which the engine ends a reply already


@dataclass(frozen=True)
class Form:
    opening: str = ""  # of the model's turn, where the template leaves it out
    surplus: str = ""  # what the template writes in its place
    turn_end: str = ""  # where the engine would not stop at it

    def repaired(self, template: str) -> str:
        """The template, made to open the model's turn."""
        if not self.opening:
            return template
        body = template.removesuffix("\n")  # as Jinja would
        opened = f"_text.removesuffix({self.surplus!a}) ~ {self.opening!a}"
        return (
            "{% set _text +%}" + body + "{%+ endset %}"
            "{{ " + opened + " if add_generation_prompt else _text }}"
        )  # fmt: skip


def sample_tool(name: str) -> dict[str, Any]:
    city = {"type": "string", "description": "Where."}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    function = {"name": name, "description": "The weather to come.", "parameters": parameters}
    return {"type": "function", "function": function}


def learn_form(render: Render, vocabulary: Vocabulary) -> Form:
    prompt = render([_ASKED], True)
    chat = render([_ASKED, _ANSWERED, {"role": "user", "content": _NEXT}], False)
    ended = render([_ASKED, _ANSWERED], False)
    lead = _between(chat, QUESTION, _ANSWER) or _between(ended, QUESTION, _ANSWER)
    if QUESTION not in prompt or not lead:
        return Form()
    opening = surplus = ""
    if prompt == render([_ASKED], False):
        opening, surplus = _missing_opening(prompt.rpartition(QUESTION)[2], lead, vocabulary)
    final = ended.partition(_ANSWER)[2]
    turn_end = _missing_stop(_between(chat, _ANSWER, _NEXT) or final, final, lead, vocabulary)
    if turn_end and _is_inside_a_turn(turn_end, render):
        turn_end = ""
    return Form(opening, surplus, turn_end)


def _marks_in(text: str, vocabulary: Vocabulary) -> list[str]:
    """In order. A fine-tune may have been trained on marks that are no tokens of their own."""
    tokens = [mark for mark in vocabulary.marks if mark.strip() and mark in text]
    options = [*map(re.escape, sorted(tokens, key=len, reverse=True)), _WRITTEN_MARK]
    return re.findall("|".join(options), text)


def _between(text: str, first: str, second: str) -> str:
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else ""


def _missing_opening(written: str, lead: str, vocabulary: Vocabulary) -> tuple[str, str]:
    """`written` follows the question in a prompt, and `lead` where an answer comes next."""
    # Whether to think is left to the model, and a space is part of its first token.
    lead = _THINKING_MARK.split(lead)[0].rstrip(" ")
    if written.startswith(lead.rstrip()):
        return "", ""
    # A template that was made for training may close the whole text.
    closings = [stop + written[len(written.rstrip()) :] for stop in vocabulary.stops]
    for surplus in ("", *closings):
        kept = written.removesuffix(surplus)
        if lead.startswith(kept):
            return lead[len(kept) :], surplus
    return "", ""


def _missing_stop(onward: str, final: str, lead: str, vocabulary: Vocabulary) -> str:
    """`onward` follows an answer that has a next turn, and `final` one that ends the chat."""
    marks, last_marks = _marks_in(onward, vocabulary), _marks_in(final, vocabulary)
    if any(stop in onward for stop in vocabulary.stops):
        return ""
    closing = list(os.path.commonprefix([marks, last_marks]))
    if not closing and not last_marks and onward.lstrip().startswith(tuple(marks[:1])):
        closing = marks[:1]  # the turn ends where the next begins
    # What also closes the user's turn ends every reply, be it text or a call.
    shared = [mark for mark in closing if lead.lstrip().startswith(mark)]
    return next(iter(shared or [mark for mark in closing if mark in vocabulary.marks]), "")


def _is_inside_a_turn(mark: str, render: Render) -> bool:
    """Some models close a thought, or the words before a call, with the mark and go on."""
    thoughts = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), _THOUGHT)
    thinking = render([_ASKED, _ANSWERED | thoughts], False)
    function = {"name": _TOOL, "arguments": {"city": "Oslo"}}
    calls = [{"id": "call00001", "type": "function", "function": function}]
    calling = render([_ASKED, _ANSWERED | {"tool_calls": calls}], False)
    return mark in _between(thinking, _THOUGHT, _ANSWER) + _between(calling, _ANSWER, _TOOL)
