"""The owner's own jobs for `check`, each with what its reply must be."""

import json
from collections.abc import Iterator
from pathlib import Path

import msgspec

from vllm_worker.client.endpoint_spec import invalid_option
from vllm_worker.client.lines import read_lines
from vllm_worker.errors import WorkerError
from vllm_worker.system.wording import shorten

_HINT = 'Write each line as {"input": {...}, "expect": "text in the reply"}.'


class Expectation(msgspec.Struct, forbid_unknown_fields=True):
    input: object
    expect: str | list[str] | dict[str, object] | None = None
    error: str | None = None  # the code with which the job must fail

    def fault_in(self, outcome: object) -> str | None:
        """`outcome` is the job's output, or the WorkerError with which it failed."""
        if isinstance(outcome, WorkerError):
            return None if outcome.code == self.error else f"it failed with {outcome}"
        text = text_of(outcome)
        got = f"The reply is {shorten(json.dumps(text or outcome, ensure_ascii=False), 300)}"
        if self.error:
            return f"it did not fail with {self.error}. {got}"
        if isinstance(self.expect, dict):
            return None if _has_all(outcome, self.expect) else f"other values were expected. {got}"
        wanted = [self.expect] if isinstance(self.expect, str) else self.expect or []
        missing = [each for each in wanted if each.casefold() not in text.casefold()]
        if missing:
            return f"{json.dumps(missing[0], ensure_ascii=False)} was expected. {got}"
        is_empty = not text.strip() if _choices_in(outcome) else outcome in (None, "", [], {})
        return "its reply is empty" if is_empty else None


def read_expectations(path: Path) -> dict[int, Expectation]:
    """By line number."""
    found = {}
    for line in read_lines(path):
        try:
            found[line.number] = msgspec.convert(line.parse(), Expectation)
        except msgspec.ValidationError as error:
            raise invalid_option(f"{path}, line {line.number}: {error}.", _HINT) from None
        except ValueError as error:
            raise invalid_option(f"{path}, line {line.number} {error}.", _HINT) from None
    if not found:
        raise invalid_option(f"{path} has no jobs.", _HINT)
    return found


def text_of(output: object) -> str:
    """What the model wrote, if the output has a known shape, and otherwise all its text."""
    choices = _choices_in(output)
    if not choices:
        return "".join(_strings_in(output))
    parts = (
        c.get("message") or c.get("delta") or c.get("tokens") or c.get("text") for c in choices
    )
    return "".join(text for part in parts for text in _strings_in(part))


def _choices_in(output: object) -> list[dict[str, object]]:
    if isinstance(output, list):
        return [choice for part in output for choice in _choices_in(part)]
    choices = output.get("choices") if isinstance(output, dict) else None
    return [c for c in choices if isinstance(c, dict)] if isinstance(choices, list) else []


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = [part for key, part in value.items() if key not in ("role", "id", "type")]
    if isinstance(value, str):
        yield value
    for part in value if isinstance(value, list) else ():
        yield from _strings_in(part)


def _has_all(value: object, wanted: object) -> bool:
    if not (isinstance(wanted, dict) and isinstance(value, dict)):
        return value == wanted
    return all(key in value and _has_all(value[key], part) for key, part in wanted.items())
