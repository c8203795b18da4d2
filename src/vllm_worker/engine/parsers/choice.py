"""Tries every parser on the samples. `python -m` reads a Subject and prints a Choice, as JSON."""

import contextlib
import dataclasses
import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm.reasoning import ReasoningParserManager
from vllm.renderers.chat_utils import load_chat_template
from vllm.tokenizers import get_tokenizer
from vllm.utils.mistral import is_mistral_tokenizer

from vllm_worker.engine.parsers.candidates import parser_class
from vllm_worker.engine.parsers.reasoning_trials import choose_reasoning_parser
from vllm_worker.engine.parsers.samples import Sampler
from vllm_worker.engine.parsers.subject import GPT_OSS, Choice, Subject
from vllm_worker.engine.parsers.tool_trials import choose_tool_parser
from vllm_worker.engine.patches import tokenizer_label


def choose(subject: Subject) -> Choice:
    if subject.model_type == "gpt_oss":  # vLLM uses neither its template nor any other parser
        return GPT_OSS
    tokenizer = get_tokenizer(
        subject.tokenizer,
        tokenizer_mode=subject.tokenizer_mode,
        trust_remote_code=subject.trust_remote_code,
    )
    if is_mistral_tokenizer(tokenizer):  # it has no template, and its parsers go by its version
        thinks = parser_class(tokenizer, reasoning="mistral") is not None
        return Choice("mistral", "mistral" if thinks else None, writes_calls=True)
    template = load_chat_template(subject.template) or _processors_template(subject, tokenizer)
    sampler = Sampler(tokenizer, template, subject.template_arguments, _stops(subject, tokenizer))
    with _quietly():
        choice = choose_tool_parser(tokenizer, sampler, subject.model_type)
        choice = choose_reasoning_parser(tokenizer, sampler, subject.model_type, choice)
    if not subject.is_written_in_code:
        return choice
    mode = subject.tokenizer_mode
    own = mode if mode in ReasoningParserManager.list_registered() else None
    reasoning = choice.reasoning or own
    return Choice(choice.tools or mode, reasoning, has_reasoning_markup=bool(reasoning))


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
    tokenizer_label.install()
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as answer:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout
        json.dump(dataclasses.asdict(choose(Subject(**json.load(sys.stdin)))), answer)
