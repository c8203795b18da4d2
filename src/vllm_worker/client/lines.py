"""Reads a file of JSON lines as people save it, one line at a time."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_worker.client.endpoint_spec import invalid_option

LONGEST_LINE = 9_000_000  # RunPod takes 10 MB for a job


@dataclass(frozen=True)
class Line:
    number: int
    text: str

    def parse(self) -> object:
        """Raises ValueError, with a message that goes on from "Line 3"."""
        try:
            size = len(self.text.encode())
        except UnicodeError:
            raise ValueError("is not valid text; save the file as UTF-8") from None
        if size > LONGEST_LINE:
            raise ValueError(f"is over {LONGEST_LINE:,} bytes, which a job cannot hold")
        try:
            return json.loads(self.text, parse_constant=_refuse_constant)
        except json.JSONDecodeError as error:
            raise ValueError(f"is not valid JSON: {error.msg} at column {error.colno}") from None
        except RecursionError:
            raise ValueError("is nested too deeply") from None


def _refuse_constant(name: str) -> object:
    raise ValueError(f"is not valid JSON: it has {name}")


def read_lines(path: Path) -> Iterator[Line]:
    """Leaves out empty lines. A damaged line is an error only when it is parsed."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            yield from _lines_of(io.TextIOWrapper(file, encoding, errors))
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise invalid_option(f"{path} cannot be read: {reason}.", "Check the file.") from None


def _lines_of(file: io.TextIOWrapper) -> Iterator[Line]:
    for number, text in enumerate(iter(lambda: file.readline(LONGEST_LINE + 2), ""), 1):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = file.readline(LONGEST_LINE)
        # Files that were joined have a byte-order mark in their middle too.
        stripped = text if len(text) > LONGEST_LINE + 1 else text.strip("\ufeff\x1a \t\n")
        if stripped:
            yield Line(number, stripped)
