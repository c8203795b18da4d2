"""Tries every parser on the samples. `python -m` reads a Subject and prints a Choice, as JSON."""

import contextlib
import dataclasses
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.renderers.chat_utils import load_chat_template
from vllm.tokenizers import get_tokenizer
from vllm.tool_parsers import ToolParserManager
from vllm.utils.mistral import is_mistral_tokenizer

from vllm_worker.engine.parsers.families import nearest_tool_parser, standing
from vllm_worker.engine.parsers.reading import Reading, read
from vllm_worker.engine.parsers.samples import (
    ANSWER,
    ARGUMENT_SETS,
    NOT_THINKING,
    THOUGHT,
    Sample,
    Sampler,
    calls_with,
)
from vllm_worker.engine.parsers.subject import Choice, Subject

_PLAIN = Reading("", ANSWER, [])
# These read marks of their own, and are of use with no other model.
_GPT_OSS = Choice(tools="openai", reasoning="openai_gptoss", writes_calls=True)


def choose(subject: Subject) -> Choice:
    if subject.model_type == "gpt_oss":  # vLLM uses neither its template nor any other parser
        return _GPT_OSS
    tokenizer = get_tokenizer(
        subject.tokenizer,
        tokenizer_mode=subject.tokenizer_mode,
        trust_remote_code=subject.trust_remote_code,
    )
    if is_mistral_tokenizer(tokenizer):  # it has no template, and its parsers go by its version
        thinks = _parser(tokenizer, reasoning_parser_name="mistral") is not None
        return Choice("mistral", "mistral" if thinks else None, writes_calls=True)
    template = load_chat_template(subject.template) or _processors_template(subject, tokenizer)
    sampler = Sampler(tokenizer, template, subject.template_arguments, _stops(subject, tokenizer))
    with _quietly():
        tools = nearest = None
        writes_calls = False
        for names in ARGUMENT_SETS:
            if not tools and (call := sampler.calls(calls_with(names, 1))):
                writes_calls = True
                tools, near = _tool_parser(subject, tokenizer, sampler, call, names)
                nearest = nearest or near
        thought = sampler.reasoning(template or str(getattr(tokenizer, "chat_template", "")))
        reasoning = _reasoning_parser(subject, tokenizer, sampler, thought) if thought else None
    if subject.is_written_in_code:
        mode = subject.tokenizer_mode
        tools = tools or mode
        reasoning = reasoning or (
            mode if mode in ReasoningParserManager.list_registered() else None
        )
    nearest = nearest or nearest_tool_parser(subject)
    return Choice(tools, reasoning, nearest, writes_calls, bool(thought or reasoning))


def _tool_parser(
    subject: Subject, tokenizer: Any, sampler: Sampler, call: Sample, names: Sequence[str]
) -> tuple[str | None, str | None]:
    """The one that fits, and else the one that came nearest."""
    expected = calls_with(names, 2)
    two_calls, plain = sampler.calls(expected), sampler.answer(tools=True)
    ranks: dict[str, tuple[Any, ...]] = {}
    for name in set(ToolParserManager.list_registered()) - {_GPT_OSS.tools}:
        parser = _parser(tokenizer, tool_parser_name=name, enable_auto_tools=True)
        readings = read(parser, tokenizer, call) if parser else []
        if not any(reading.calls for reading in readings):
            continue
        right = [reading.calls == expected[:1] for reading in readings]
        both = read(parser, tokenizer, two_calls) if two_calls else []
        spoken = read(parser, tokenizer, plain) if plain else []
        ranks[name] = (
            sum(right),
            all(reading.content.endswith(ANSWER) and not reading.calls for reading in spoken),
            sum(reading.calls == expected for reading in both),
            not any(reading.content for reading in readings),
            standing(name, subject),
        )
    best = max(sorted(ranks), key=ranks.__getitem__, default=None)
    return (best, None) if best and ranks[best][:2] == (2, True) else (None, best)


def _reasoning_parser(
    subject: Subject, tokenizer: Any, sampler: Sampler, thought: Sample
) -> str | None:
    # Where thinking is switched off, the answer must not be taken for a thought.
    answers = [sampler.answer(), sampler.answer(**NOT_THINKING)]
    unthinking = [answer for answer in answers if answer and answer.prompt != thought.prompt]
    ranks: dict[str, tuple[Any, ...]] = {}
    for name in set(ReasoningParserManager.list_registered()) - {_GPT_OSS.reasoning}:
        parser = _parser(tokenizer, reasoning_parser_name=name)
        if parser and read(parser, tokenizer, thought) == [Reading(THOUGHT, ANSWER, [])] * 2:
            keeps = sum(read(parser, tokenizer, answer) == [_PLAIN] * 2 for answer in unthinking)
            ranks[name] = (keeps, standing(name, subject))
    return max(sorted(ranks), key=ranks.__getitem__, default=None)


def _parser(tokenizer: Any, **names: Any) -> Any:
    try:
        return ParserManager.get_parser(tokenizer=tokenizer, **names)
    except Exception:  # it needs tokens or a package that are not here
        return None


def _processors_template(subject: Subject, tokenizer: Any) -> str | None:
    file = Path(subject.tokenizer, "chat_template.json")
    if getattr(tokenizer, "chat_template", None) or not file.is_file():
        return None
    return str(json.loads(file.read_bytes())["chat_template"])


def _stops(subject: Subject, tokenizer: Any) -> list[str]:
    """Where the engine would end a reply."""
    ids = [tokenizer.eos_token_id]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        more = json.loads(Path(subject.tokenizer, "generation_config.json").read_bytes())[
            "eos_token_id"
        ]
        ids += more if isinstance(more, list) else [more]
    return [tokenizer.decode([id], skip_special_tokens=False) for id in ids if isinstance(id, int)]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Most parsers fail on the sample, and would each log a traceback."""
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


if __name__ == "__main__":
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as answer:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout
        json.dump(dataclasses.asdict(choose(Subject(**json.load(sys.stdin)))), answer)
