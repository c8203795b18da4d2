"""The names that clients have for one thing, and each route's own name for it."""

import re
from collections.abc import Container
from typing import Any

from vllm_worker.jobs.refusals import field_name
from vllm_worker.jobs.request import Json
from vllm_worker.jobs.values import unquote

# vLLM has fields of these names, and so have many clients, with values of their own.
LABELS = frozenset({"user", "priority", "request_id", "session_id", "metadata"})
SYSTEM_PROMPT = "system_prompt"

# The first name of each row stands for its meaning. Of two that a route has, it obeys the earlier.
_SYNONYMS = (
    (
        *("max_completion_tokens", "max_tokens", "max_output_tokens"),
        *("max_new_tokens", "max_gen_len", "n_predict", "num_predict"),
    ),
    ("stop", "stop_sequences", "stop_sequence", "stop_strings", "stopping_strings", "stops"),
    ("min_tokens", "min_new_tokens"),
    ("repetition_penalty", "repeat_penalty", "rep_pen"),
    ("vllm_xargs", "extra_args"),
)
_SYSTEM_PROMPTS = (SYSTEM_PROMPT, "system_message", "system", "instructions")
MEANINGS = {name: names[0] for names in (*_SYNONYMS, _SYSTEM_PROMPTS) for name in names}

_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")
_MOST_WARNINGS = 10


def snake_case(name: str) -> str:
    if name.islower():
        return name
    words = _WORD_BREAK.split(name)
    return "_".join(words).lower() if len(words) > 1 else name


def meaning_of(name: str) -> str:
    name = snake_case(name)
    return MEANINGS.get(name, name)


def is_given(value: Any) -> bool:
    return value is not None and value != ""


def warn_of_conflict(name: str, loser: Any, winner: Any, which: str, warnings: list[str]) -> None:
    if len(warnings) < _MOST_WARNINGS and unquote(loser) != unquote(winner):
        warnings.append(f"{field_name(name)} is given twice; {which} is used.")


def undo_camel_case(fields: Json, known: Container[str], warnings: list[str]) -> None:
    """A label keeps its name: `requestId` is the caller's own, and means nothing to vLLM."""
    for name in list(fields):
        real = snake_case(name)
        if real == name or real in LABELS or not (real in known or real in MEANINGS):
            continue
        value = fields.pop(name)
        if fields.get(real) is None:
            fields[real] = value
        elif value is not None:
            warn_of_conflict(name, value, fields[real], f'"{real}"', warnings)


def use_own_names(fields: Json, known: Container[str], warnings: list[str]) -> None:
    """Moves each value that came under another API's name to the name among `known`."""
    for names in _SYNONYMS:
        own = [name for name in names if name in known]
        foreign = [name for name in names if name not in known and _asks(fields.get(name))]
        if not (own and foreign):
            continue
        target = next((name for name in own if is_given(fields.get(name))), own[-1])
        for name in foreign:
            value, present = fields.pop(name), fields.get(target)
            if names[0] == "stop":
                fields[target] = _all_stops(present, value)
            elif is_given(present):
                warn_of_conflict(name, value, present, f'"{target}"', warnings)
            else:
                fields[target] = value
    # transformers' way to ask for the likeliest token each time.
    if unquote(fields.get("do_sample")) is False and not fields.get("temperature"):
        del fields["do_sample"]
        fields["temperature"] = 0


def _asks(value: Any) -> bool:
    """llama.cpp and Ollama send a negative number for "no limit"."""
    return is_given(value) and not (type(value) is int and value < 0)


def _all_stops(*values: Any) -> list[Any]:
    stops: list[Any] = []
    for value in filter(is_given, values):
        stops += value if isinstance(value, list) else [value]
    return list(dict.fromkeys(stops)) if all(type(stop) is str for stop in stops) else stops
