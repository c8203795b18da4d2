"""Reads text and JSON in the same way, whichever editor or shell saved them."""

import json
import re
from typing import Any

_STRING = r'("(?:[^"\\]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|(?://|#)[^\n]*")
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[}}\]])")


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, and ends every line with LF.

    Raises ValueError for any other encoding. YAML files and templates are decoded here too, because
    PyYAML detects UTF-16 only if it has a byte-order mark.
    """
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        problem = f"line {line} is not valid {error.encoding.upper()}"
        raise ValueError(f"{problem}; save the file as UTF-8") from error
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is not text; save the file as UTF-8")
    # Ctrl-Z is the end-of-file mark that some Windows tools still append.
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_loose_json(data: bytes | str) -> object:
    """Parses JSON that may have trailing commas, and comments that start with `#` or `//`.

    Raises ValueError for any other fault. The libraries for lenient JSON do not serve here: those
    for JSON5 refuse `#`, and the others accept a damaged file, which has to be fetched again.
    """
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        text = data if isinstance(data, str) else decode_text(data)
        if not text.lstrip().startswith(("{", "[", "#", "//")):
            raise  # plain text such as 1//2 has no comment in it
        for pattern in (_COMMENT, _TRAILING_COMMA):
            text = pattern.sub(lambda match: match[1] or "", text)
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            raise error from None


def parse_json_object(data: bytes) -> dict[str, Any]:
    """Like `parse_loose_json`, but returns an empty dict unless `data` holds a JSON object."""
    try:
        content = parse_loose_json(data)
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def split_at_strings(text: str) -> list[str]:
    """Splits JSON text so that every second part is a string literal, with its quotes."""
    return re.split(_STRING, text)
