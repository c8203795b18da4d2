"""Renders chat templates as transformers does, within limits. It is run as a program of its own.

It reads lines of a template, its variables and a time limit, and writes a line for each outcome.
"""

import functools
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MEMORY_BYTES = 2**30
_SPARE_CHARACTERS = 10**6


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def serve() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    compiled = functools.lru_cache(64)(environment.from_string)
    for line in sys.stdin.buffer:
        template, variables, seconds = json.loads(line)
        # The signal ends this process even inside one long call, and counts no time spent waiting.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            program = compiled(template)
            outcome = {"text": "" if variables is None else program.render(variables)}
        except MemoryError:
            return
        except Exception as error:
            outcome = {"error": str(error)[:500] or type(error).__name__}
        if len(outcome.get("text", "")) > 4 * len(line) + _SPARE_CHARACTERS:
            return
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    serve()
