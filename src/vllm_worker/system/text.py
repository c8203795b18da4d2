"""Reading text files the same way, whichever editor or shell saved them."""

import json
import re
from typing import Any

_STRING = r'("(?:[^"\\]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|(?://|#)[^\n]*")
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[}}\]])")


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, to LF-ended lines. Raises ValueError for anything else.

    YAML and templates take JSON's rule too: PyYAML's own knows only UTF-16 with a byte-order mark.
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


def parse_loose_json(data: bytes) -> Any:
    """JSON in any of its encodings, with the trailing commas and comments that editing leaves."""
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        text = decode_text(data)
        for slip in (_COMMENT, _TRAILING_COMMA):
            text = slip.sub(lambda match: match[1] or "", text)
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            raise error from None
