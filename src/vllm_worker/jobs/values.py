"""Converts a field's value to the expected type if its meaning is clear, as with "5"."""

import json
from collections.abc import Set
from typing import Any

from vllm_worker.jobs.refusals import invalid, quote
from vllm_worker.jobs.request import Json
from vllm_worker.jobs.size_limits import check_values

_MOST_QUOTED_VALUES = 200_000  # MAX_JOB_VALUES did not count JSON inside a string
_JSON_TYPES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "unknown")


def unquote(value: object) -> object:
    """If `value` is a string that holds JSON, returns it parsed. Otherwise returns it unchanged."""
    if not isinstance(value, str):
        return value
    word = value.strip()
    if len(word) > _MOST_QUOTED_VALUES and sum(map(word.count, "[{,")) > _MOST_QUOTED_VALUES:
        return value
    try:
        spelled: object = json.loads(word.lower() if len(word) <= len("false") else word)
    except (ValueError, RecursionError):
        return value
    check_values(spelled)
    return spelled


def as_type(name: str, value: object, types: Set[str]) -> Any:
    """Converts `value` to one of the JSON `types`, or raises WorkerError.

    Empty `types` allow any.
    """
    if not types or json_type(value) in types:
        return value
    meant = unquote(value)
    kind = json_type(meant)
    if kind in types or (kind == "integer" and "number" in types):
        return meant
    if isinstance(meant, float) and "integer" in types and meant.is_integer():
        return int(meant)
    if kind == "integer" and "boolean" in types and meant in (0, 1):
        return bool(meant)
    wanted = " or ".join(sorted(types - {"null"}))
    raise invalid(
        f"{quote(name)} has the wrong type: {json_type(value)}.", f"Send it as JSON {wanted}."
    )


def as_object(name: str, value: object) -> Json:
    """Returns a copy of a JSON object. None and "" count as an empty object."""
    return {} if value is None or value == "" else dict(as_type(name, value, {"object"}))


def put(fields: Json, name: str, value: object) -> None:
    """Sets a field, and raises WorkerError if the caller also gave it with another value."""
    present = fields.get(name)
    if present is not None and present != value and unquote(present) != unquote(value):
        raise invalid(f"{quote(name)} is given twice, with different values.", "Give it once.")
    fields[name] = value
