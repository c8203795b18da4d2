"""Reading a value that may be quoted or misplaced, when what is meant is plain."""

import json
from collections.abc import Set
from typing import Any

from vllm_worker.jobs.refusals import invalid, quote
from vllm_worker.jobs.request import Json
from vllm_worker.jobs.size_limits import check_values

_MOST_QUOTED_VALUES = 200_000  # JSON inside a string has escaped the count of a job's values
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


def unquote(value: Any) -> Any:
    """The JSON value that a string spells, else the value as it is."""
    if not isinstance(value, str):
        return value
    word = value.strip()
    if len(word) > _MOST_QUOTED_VALUES and sum(map(word.count, "[{,")) > _MOST_QUOTED_VALUES:
        return value
    try:
        spelled = json.loads(word.lower() if len(word) <= len("false") else word)
    except (ValueError, RecursionError):
        return value
    check_values(spelled)
    return spelled


def as_type(name: str, value: Any, types: Set[str]) -> Any:
    """`value` as one of the JSON `types`; no types means any."""
    if not types or json_type(value) in types:
        return value
    meant = unquote(value)
    kind = json_type(meant)
    if kind in types or (kind == "integer" and "number" in types):
        return meant
    if kind == "number" and "integer" in types and meant.is_integer():
        return int(meant)
    if kind == "integer" and "boolean" in types and meant in (0, 1):
        return bool(meant)
    wanted = " or ".join(sorted(types - {"null"}))
    raise invalid(
        f"{quote(name)} has the wrong type: {json_type(value)}.", f"Send it as JSON {wanted}."
    )


def as_object(name: str, value: Any) -> Json:
    """A copy of a JSON object that the caller may change; nothing counts as an empty one."""
    return {} if value is None or value == "" else dict(as_type(name, value, {"object"}))


def put(fields: Json, name: str, value: Any) -> None:
    """Set a field that the caller may have given in another place or spelling too."""
    present = fields.get(name)
    if present is not None and present != value and unquote(present) != unquote(value):
        raise invalid(f"{quote(name)} is given twice, with different values.", "Give it once.")
    fields[name] = value
