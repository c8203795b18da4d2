"""Wording for a job that is refused."""

import difflib
import json
import re
from collections.abc import Iterable

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError

_QUOTED_CHARACTERS = 80
_PLAIN_NAME = re.compile(r"[\w.-]{1,40}", re.ASCII)


def refuse(code: str, message: str, hint: str) -> WorkerError:
    return WorkerError(code, message, hint, Blame.REQUEST)


def invalid(message: str, hint: str) -> WorkerError:
    return refuse(Code.INVALID_REQUEST, message, hint)


def quote(text: str) -> str:
    """A caller's text, made short and printable."""
    if len(text) > _QUOTED_CHARACTERS:
        text = text[:_QUOTED_CHARACTERS] + "..."
    return json.dumps(text)


def field_name(name: str) -> str:
    """Warnings are logged, so a key that may be a sentence of the caller's is left out."""
    return f'"{name}"' if _PLAIN_NAME.fullmatch(name) else "A field"


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(name[:_QUOTED_CHARACTERS].lower(), list(known), 1, cutoff)
    return matches[0] if matches else None


def unknown_field(name: str, known: Iterable[str]) -> WorkerError:
    names = sorted(known)
    match = nearest(name, names)
    hint = f'Did you mean "{match}"?' if match else f"Use one of: {', '.join(names)}."
    return refuse(Code.UNKNOWN_FIELD, f"{quote(name)} is not a field or sampling parameter.", hint)
