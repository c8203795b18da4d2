"""Helpers that build the errors with which a job is refused."""

import json
import re
from collections.abc import Iterable

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system.wording import nearest

_QUOTED_CHARACTERS = 80
_PLAIN_NAME = re.compile(r"[\w.-]{1,40}", re.ASCII)


def refuse(code: str, message: str, hint: str) -> WorkerError:
    return WorkerError(code, message, hint, Blame.REQUEST)


def invalid(message: str, hint: str) -> WorkerError:
    return refuse(Code.INVALID_REQUEST, message, hint)


def quote(text: str) -> str:
    """Shortens and quotes a caller's text for an error message."""
    if len(text) > _QUOTED_CHARACTERS:
        text = text[:_QUOTED_CHARACTERS] + "..."
    return json.dumps(text)


def field_name(name: str) -> str:
    """Quotes a field's name for a warning.

    Warnings are logged, so a key that may be the caller's own text is replaced by "A field".
    """
    return f'"{name}"' if _PLAIN_NAME.fullmatch(name) else "A field"


def unknown_field(name: str, known: Iterable[str]) -> WorkerError:
    names = sorted(known)
    match = nearest(name, names, cutoff=0.6)
    hint = f'Did you mean "{match}"?' if match else f"Use one of: {', '.join(names)}."
    return refuse(Code.UNKNOWN_FIELD, f"{quote(name)} is not a field or sampling parameter.", hint)
