"""Small helpers for the text of messages."""

import difflib
from collections.abc import Iterable

_LONGEST_NAME = 80  # comparing takes quadratic time, and no real name is longer


def nearest(name: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The known name that `name` is most like, in any letter case. `cutoff` is from 0 to 1."""
    by_lower = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(name[:_LONGEST_NAME].lower(), by_lower, 1, cutoff)
    return by_lower[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a sentence that suggests the nearest name, or nothing if none is near."""
    match = nearest(name, known)
    return f" (did you mean {match}?)" if match else ""


def shorten(text: str, longest: int) -> str:
    """Keeps both ends: a compiler's report starts with its command and ends with the fault."""
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]} [{len(text) - 2 * half} more characters] {text[-half:]}"
