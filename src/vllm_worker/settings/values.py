"""Converts one value, as a person or a web form gave it, to the type that its flag takes."""

import ast
import contextlib
import json
import math
import re
from fractions import Fraction
from typing import Any

from vllm_worker.system.text import parse_loose_json, split_at_strings
from vllm_worker.system.variable_text import BLANK_WORDS, clean
from vllm_worker.system.wording import did_you_mean
from vllm_worker.vllm_facts.facts import Flag
from vllm_worker.vllm_facts.flag_names import FlagName

_TRUE = ("true", "1", "yes", "y", "on")
_FALSE = ("false", "0", "no", "n", "off")
# As in vLLM: lower case is decimal, upper case is binary.
_SIZE = re.compile(r"\b(\d+(?:\.\d+)?)([kKmMgGtT])\b")
# vLLM states no lower limit for these, yet 0 is a value and not a blank field.
_ZERO_IS_A_VALUE = (FlagName.SEED, FlagName.MAX_LOG_LEN, FlagName.DATA_PARALLEL_START_RANK)

TEXT = Flag("text", "str")
COUNT = Flag("count", "int", minimum=1)


class BadValue(ValueError):
    """An invalid value. The message continues a sentence that starts with "NAME=value"."""


def convert(flag: Flag, value: object) -> Any:
    """Converts a variable's text or a YAML value. Returns None if the value means "not set"."""
    if isinstance(value, str):
        value = clean(value)
        if "\0" in value:
            raise BadValue("holds a NUL character")
    if _means_unset(flag, value):
        return None
    if flag.words != "one":
        return _list(flag, value) or None
    if flag.kind in ("json", "json_or_str"):
        return _json(flag, value)
    return _scalar(flag, value)


def accepted(flag: Flag) -> str:
    """Describes in words what a flag accepts, for error messages and the manual."""
    if flag.kind == "bool":
        return "true or false"
    if flag.kind == "json" or (flag.kind == "json_or_str" and not isinstance(flag.default, str)):
        return "a JSON list" if isinstance(flag.default, list) else "a JSON object"
    if flag.kind == "json_or_str":
        return "a JSON object, or text"
    if flag.choices and not flag.open_choices:
        return "one of " + ", ".join(flag.choices)
    if flag.kind == "str":
        return "text"
    limits = {
        "at least": flag.minimum,
        "above": flag.above,
        "at most": flag.maximum,
        "below": flag.below,
    }
    words = " and ".join(
        f"{word} {limit:.15g}" for word, limit in limits.items() if limit is not None
    )
    return ("a whole number" if flag.kind == "int" else "a number") + (words and f", {words}")


def parse_json(text: str) -> object:
    """Parses a setting as a JSON file is parsed, and in three forms that only settings take.

    Those forms are vLLM's sizes such as 80m, quotes escaped for a shell, and Python's `repr`.
    """
    parts = split_at_strings(text)
    parts[::2] = [_SIZE.sub(lambda size: str(_expand(size)), part) for part in parts[::2]]
    errors = []
    for candidate in (text, "".join(parts), text.replace('\\"', '"')):
        try:
            return parse_loose_json(candidate)
        except (ValueError, RecursionError) as error:
            errors.append(error)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text)))
    raise BadValue(f"is not valid JSON ({errors[0]})")


def _means_unset(flag: Flag, value: object) -> bool:
    if not isinstance(value, str):
        return value is None
    word = value.lower()
    if word == "auto":
        is_a_choice = word in flag.choices and flag.default not in (None, "auto")
        return not is_a_choice and flag.name != FlagName.SERVED_MODEL_NAME
    return word in BLANK_WORDS and word not in flag.choices


def _scalar(flag: Flag, value: object) -> object:
    if isinstance(value, list | dict):
        raise _refusal(flag)
    text = str(value)
    if flag.kind == "bool":
        if text.lower() not in _TRUE + _FALSE:
            raise _refusal(flag)
        return text.lower() in _TRUE
    if flag.kind in ("int", "float"):
        return _number(flag, text)
    return _choice(flag, text) if flag.choices else text


def _choice(flag: Flag, text: str) -> str:
    def fold(word: str) -> str:
        return word.lower().replace("-", "_")

    matches = [choice for choice in flag.choices if fold(choice) == fold(text)]
    if matches and text not in matches:
        return matches[0]
    if matches or flag.open_choices:
        return text
    raise BadValue(f"must be {accepted(flag)}{did_you_mean(text.lower(), flag.choices)}")


def _number(flag: Flag, text: str) -> int | float | None:
    number: int | float
    try:
        size = _SIZE.fullmatch(text)
        if size and flag.kind == "int":
            number = _expand(size)
        else:
            number = int(text) if text.lstrip("+-").isdecimal() else float(text)
        if not math.isfinite(number) or (flag.kind == "int" and number != int(number)):
            raise ValueError(text)
    except (ValueError, OverflowError):
        raise _refusal(flag) from None
    number = int(number) if flag.kind == "int" else float(number)
    if number in (0, -1) and flag.words == "one" and _is_blank_field(flag, number):
        return None
    if not _within_limits(flag, number):
        raise _refusal(flag)
    return number


def _is_blank_field(flag: Flag, number: float) -> bool:
    """RunPod's console sends 0 or -1 for a number that was left empty."""
    if not _within_limits(flag, number) or flag.name == FlagName.MAX_MODEL_LEN:
        return True
    if flag.minimum == number:
        return False
    return number == -1 or (flag.default is None and flag.name not in _ZERO_IS_A_VALUE)


def _within_limits(flag: Flag, number: float) -> bool:
    return (
        (flag.minimum is None or number >= flag.minimum)
        and (flag.above is None or number > flag.above)
        and (flag.maximum is None or number <= flag.maximum)
        and (flag.below is None or number < flag.below)
        and (not flag.choices or flag.open_choices or str(number) in flag.choices)
    )


def _expand(size: re.Match[str]) -> int:
    base = 1024 if size[2].isupper() else 1000
    return int(Fraction(size[1]) * base ** ("kmgt".index(size[2].lower()) + 1))


def _items(flag: Flag, value: object) -> list[object]:
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    if value.startswith("[") and value.endswith("]"):
        with contextlib.suppress(BadValue):
            return _items(flag, parse_json(value))
        value = value[1:-1]
    # A served name may hold spaces.
    separator = "," if flag.name == FlagName.SERVED_MODEL_NAME else r"[,\s]"
    return [clean(item) for item in re.split(separator, value) if clean(item)]


def _list(flag: Flag, value: object) -> list[object]:
    items = [_scalar(flag, item) for item in _items(flag, value) if item not in (None, "")]
    if any(str(item).startswith("-") for item in items):
        raise BadValue("has an item that starts with '-', which vLLM would take for a flag")
    return items


def _json(flag: Flag, value: object) -> object:
    if isinstance(flag.default, list):
        return _items(flag, value) or None
    if isinstance(value, str):
        if value.startswith("{"):
            value = parse_json(value)
        elif flag.name == FlagName.LIMIT_MM_PER_PROMPT:
            value = _counts(value)
        elif flag.kind == "json_or_str" and isinstance(flag.default, str):
            return value
    if not isinstance(value, dict):
        raise _refusal(flag)
    try:
        value = json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        raise _refusal(flag) from None  # YAML has dates, sets and cycles
    if flag.keys:
        value = {key.replace("-", "_"): item for key, item in value.items()}
        for key in value:
            if key not in flag.keys:
                raise BadValue(f"has the unknown key {key}{did_you_mean(key, flag.keys)}")
    return value or None


def _counts(text: str) -> dict[str, int]:
    pair = r"(\w+)\s*=\s*(\d{1,9})"
    if not re.fullmatch(rf"(?:{pair}(?:[,\s]+|$))+", text):
        raise BadValue('must look like image=1,video=0 or {"image": 1, "video": 0}')
    return {name.lower(): int(count) for name, count in re.findall(pair, text)}


def _refusal(flag: Flag) -> BadValue:
    return BadValue(f"must be {accepted(flag)}")
