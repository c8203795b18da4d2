"""Translates other APIs' names for a field, such as `max_new_tokens`, into the route's own."""

import re
from collections.abc import Container

from vllm_worker.jobs.refusals import field_name
from vllm_worker.jobs.request import Json
from vllm_worker.jobs.values import unquote

# vLLM has fields with these names, but many clients use the same names for their own data.
LABELS = frozenset({"user", "priority", "request_id", "session_id", "metadata"})
SYSTEM_PROMPT = "system_prompt"

# Each row has the names of one setting, and its first name identifies it. If a route has two of
# them, vLLM obeys the earlier.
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
    """Returns the one name that stands for all the synonyms of `name`."""
    name = snake_case(name)
    return MEANINGS.get(name, name)


def is_given(value: object) -> bool:
    return value is not None and value != ""


def warn_of_conflict(
    name: str, loser: object, winner: object, which: str, warnings: list[str]
) -> None:
    if len(warnings) < _MOST_WARNINGS and unquote(loser) != unquote(winner):
        warnings.append(f"{field_name(name)} is given twice; {which} is used.")


def undo_camel_case(fields: Json, known: Container[str], warnings: list[str]) -> None:
    """Renames fields such as `maxTokens`.

    LABELS are left alone: `requestId` is the caller's own.
    """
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
    """Renames each field that has another API's name to its synonym in `known`."""
    for names in _SYNONYMS:
        own = [name for name in names if name in known]
        foreign = [name for name in names if name not in known and _has_effect(fields.get(name))]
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
    # In transformers, `do_sample=False` asks for greedy decoding.
    if unquote(fields.get("do_sample")) is False and not fields.get("temperature"):
        del fields["do_sample"]
        fields["temperature"] = 0


def _has_effect(value: object) -> bool:
    """False for a negative number, which llama.cpp and Ollama send to mean "no limit"."""
    return is_given(value) and not (type(value) is int and value < 0)


def _all_stops(*values: object) -> list[object]:
    stops: list[object] = []
    for value in filter(is_given, values):
        stops += value if isinstance(value, list) else [value]
    return list(dict.fromkeys(stops)) if all(type(stop) is str for stop in stops) else stops
