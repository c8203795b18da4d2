"""Finds the tool parser that reads back a model's calls, and leaves its answers as they are."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from vllm.tool_parsers import ToolParserManager

from vllm_worker.engine.parsers.candidates import family, in_order, new_parser_class, parser_class
from vllm_worker.engine.parsers.readings import keeps_answer, read
from vllm_worker.engine.parsers.samples import (
    ARGUMENT_SETS,
    FUNCTION,
    Call,
    Sample,
    Sampler,
    calls_with,
)
from vllm_worker.engine.parsers.subject import GPT_OSS, Choice, fold

_CALL_MARK = re.compile(r"<\|?(?:tool|function)_calls?\|?>")


def choose_tool_parser(tokenizer: Any, sampler: Sampler, model_type: str) -> Choice:
    parsers = _candidates(tokenizer, model_type)
    plain = sampler.answer(tools=True)
    nearest, writes_calls = None, False
    for names in ARGUMENT_SETS:
        expected = calls_with(names, 2)
        call = sampler.calls(expected[:1])
        if call is None:
            continue
        writes_calls = True
        best, fits = _best(tokenizer, parsers, plain, expected, call, sampler.calls(expected))
        if fits:
            return Choice(tools=best, writes_calls=True)
        nearest = nearest or best
    if not writes_calls and plain and FUNCTION in plain.prompt:
        return Choice(tools=_without_a_sample(tokenizer, parsers, plain, model_type))
    lacking = _lacking_package(tokenizer, model_type) if writes_calls else None
    return Choice(nearest=nearest, writes_calls=writes_calls, lacking_package=lacking)


def _candidates(tokenizer: Any, model_type: str) -> dict[str, Any]:
    """By name, in order. A parser with several names is tried under the most general one."""
    names: dict[Any, str] = {}
    parsers = {}
    for name in in_order(set(ToolParserManager.list_registered()) - {GPT_OSS.tools}, ""):
        if parser := parser_class(tokenizer, tools=name):
            parsers[name] = parser
            names.setdefault(parser.tool_parser_cls, name)
    return {name: parsers[name] for name in in_order(names.values(), model_type)}


def _best(
    tokenizer: Any,
    parsers: dict[str, Any],
    plain: Sample | None,
    expected: Sequence[Call],
    call: Sample,
    two_calls: Sample | None = None,
) -> tuple[str | None, bool]:
    """The one that comes nearest, if any reads the call, and whether that one fits."""
    ranks: dict[str, tuple[Any, ...]] = {}
    for name, parser in parsers.items():
        readings = read(parser, tokenizer, call)
        right = sum(reading.calls == expected[:1] for reading in readings)
        if not right:
            continue
        both = read(parser, tokenizer, two_calls) if two_calls else []
        ranks[name] = (
            right == len(readings) and (plain is None or keeps_answer(parser, tokenizer, plain)),
            right,
            sum(reading.calls == expected for reading in both),
            not any(reading.content for reading in readings),
        )
        if ranks[name] == (True, len(readings), len(both), True):
            break  # none can do better, and a start may be waiting
    best = max(ranks, key=ranks.__getitem__, default=None)
    return best, bool(best and ranks[best][0])


def _without_a_sample(
    tokenizer: Any, parsers: dict[str, Any], plain: Sample, model_type: str
) -> str | None:
    """For a template that offers the model its tools, but cannot write a call."""
    expected = calls_with(ARGUMENT_SETS[0], 1)
    described = list(_described_calls(plain, expected[0]))
    for call in described:
        best, fits = _best(tokenizer, parsers, plain, expected, call)
        if fits:
            return best
    if described:
        return None
    # The prompt teaches no form, so the model writes the one that its maker trained it on.
    own = (name for name in parsers if fold(model_type).startswith(fold(name)))
    return next((name for name in own if keeps_answer(parsers[name], tokenizer, plain)), None)


def _described_calls(plain: Sample, call: Call) -> Iterator[Sample]:
    """As JSON, where the prompt tells the model to write that after a mark."""
    mark = _CALL_MARK.search(plain.prompt)
    if mark is None:
        return
    closing = mark[0].replace("<", "</")
    one = json.dumps({"name": call[0], "arguments": call[1]})
    if closing not in plain.prompt:  # then only a list shows where the calls end
        yield dataclasses.replace(plain, output=f"{mark[0]}[{one}]")
    elif '"arguments"' in plain.prompt:
        is_list = re.search(re.escape(mark[0]) + r"\s*\[", plain.prompt)
        body = f"[{one}]" if is_list else one
        yield dataclasses.replace(plain, output=f"{mark[0]}\n{body}\n{closing}")


def _lacking_package(tokenizer: Any, model_type: str) -> str | None:
    """The one without which a parser of the model's family could not be tried."""
    for name in ToolParserManager.list_registered():
        if family(name) != family(model_type):
            continue
        try:
            new_parser_class(tokenizer, name, None)
        except Exception as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, ModuleNotFoundError):
                cause = cause.__cause__ or cause.__context__
            if isinstance(cause, ModuleNotFoundError):
                return cause.name
    return None
