"""Finds the reasoning parser that sets a model's thoughts apart, with thinking on and off."""

import contextlib
import dataclasses
from typing import Any

from vllm.reasoning import ReasoningParserManager

from vllm_worker.engine.parsers.candidates import in_order, parser_class
from vllm_worker.engine.parsers.marks import Marks, marks_of
from vllm_worker.engine.parsers.readings import Reading, keeps_answer, read, waits_for_thought
from vllm_worker.engine.parsers.samples import ANSWER, THOUGHT, Sample, Sampler
from vllm_worker.engine.parsers.subject import GPT_OSS, Choice

_ON = {"enable_thinking": True, "thinking": True}
_OFF = dict.fromkeys(_ON, False)
_EFFORT = _ON | {"reasoning_effort": "high"}


def choose_reasoning_parser(
    tokenizer: Any, sampler: Sampler, model_type: str, tools: Choice
) -> Choice:
    """Adds to `tools` one that vLLM can use beside its parser."""
    names = set(ReasoningParserManager.list_registered()) - {GPT_OSS.reasoning}
    parsers = {
        name: parser
        for name in in_order(names, model_type)
        if parser_class(tokenizer, tools.tools, name)
        and (parser := parser_class(tokenizer, reasoning=name))
    }
    choice = tools
    shown: list[Marks | None] = [*_marks_shown(tokenizer, sampler, parsers)]
    for marks in shown or [None]:
        thoughts, answers = _samples(tokenizer, sampler, marks)
        if not thoughts:
            continue
        best = _first_that_fits(tokenizer, parsers, thoughts, answers)
        # A template that only strips or repeats thoughts serves models that never think, too.
        is_sure = marks is None or bool(answers) or _opens(tokenizer, marks, thoughts[0])
        choice = dataclasses.replace(
            tools, reasoning=best, has_reasoning_markup=True, may_never_think=not is_sure
        )
        if best:
            break
    return choice


def _marks_shown(tokenizer: Any, sampler: Sampler, parsers: dict[str, Any]) -> list[Marks]:
    """Those of any parser that the template has: the end of a thought, or a start for the model."""
    known = []
    for parser in parsers.values():
        with contextlib.suppress(Exception):  # a parser may refuse in any way
            known.append(marks_of(parser(tokenizer, chat_template_kwargs=dict(_ON))))
    prompts = [sample.prompt.rstrip() for sample in _modes(sampler, {}, _ON, _OFF, _EFFORT)]
    return [
        marks
        for marks in dict.fromkeys(filter(None, known))
        if marks.end in sampler.source
        or any(prompt.endswith((marks.start, marks.end)) for prompt in prompts)
    ]


def _modes(sampler: Sampler, *switches: dict[str, Any]) -> list[Sample]:
    """A plain answer to each prompt that they give. No parser may need a switch with no effect."""
    samples: dict[str, Sample] = {}
    for switch in switches:
        if sample := sampler.answer(**switch):
            samples.setdefault(sample.prompt, sample)
    return list(samples.values())


def _samples(
    tokenizer: Any, sampler: Sampler, marks: Marks | None
) -> tuple[list[Sample], list[Sample]]:
    """A thought for each mode in which the model thinks, and an answer for each of the others."""
    modes = _modes(sampler, {}, _ON, _OFF)
    if marks and all(_closes(marks, mode) for mode in modes):
        modes = _modes(sampler, {}, _ON, _OFF, _EFFORT)
    asked_to_think = {mode.prompt for mode in _modes(sampler, _ON, _EFFORT)}
    thoughts, answers = [], []
    for mode in modes:
        opens = bool(marks and _opens(tokenizer, marks, mode))
        if not opens and (mode.prompt not in asked_to_think or (marks and _closes(marks, mode))):
            answers.append(mode)
        elif written := sampler.thought(mode.arguments):
            thoughts.append(written)
        elif marks:  # many templates keep no thought of an earlier turn
            output = f"{'' if opens else marks.start}\n{THOUGHT}\n{marks.end}\n\n{ANSWER}"
            thoughts.append(dataclasses.replace(mode, output=output))
    return thoughts, answers


def _first_that_fits(
    tokenizer: Any, parsers: dict[str, Any], thoughts: list[Sample], answers: list[Sample]
) -> str | None:
    apart = [Reading(THOUGHT, ANSWER, [])] * 2
    for name, parser in parsers.items():
        if (
            all(read(parser, tokenizer, thought) == apart for thought in thoughts)
            and all(keeps_answer(parser, tokenizer, answer) for answer in answers)
            # vLLM applies a request's format only once the parser says that the thought is over.
            and not any(waits_for_thought(parser, tokenizer, answer) for answer in answers)
        ):
            return name
    return None


def _opens(tokenizer: Any, marks: Marks, sample: Sample) -> bool:
    prompt = tokenizer.encode(sample.prompt, add_special_tokens=False)
    return marks.are_open_after(tokenizer, prompt)


def _closes(marks: Marks, sample: Sample) -> bool:
    return sample.prompt.rstrip().endswith(marks.end)
