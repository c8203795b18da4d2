"""Masks the owner's secrets in text that is logged, printed or sent to a caller."""

import functools
import json
import re
import shlex
from collections.abc import Iterator
from urllib.parse import quote, unquote

from vllm_worker.privacy.plain_variables import is_plain
from vllm_worker.system import environment

MASK = "***"
_ARGUMENTS = "VLLM_EXTRA_ARGS"
_PADDING = " \t\r\n'\""
# Shorter secrets are not searched for, because masking them would also garble ordinary words.
_SHORTEST = 8
_SHORTEST_IN_A_PATH = 16
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_QUERY = re.compile(r"""(://[^\s?'"]{1,2000}\?)([^\s'"]+)""")
_URL_PATH = re.compile(r"\w+://[^/\s]*(/[^\s?]+)")
_JSON_VALUE = re.compile(r'"((?:[^"\\]|\\.)*)"(\s*:)?')


def mask_secrets(text: str, *, keeps_queries: bool = False) -> str:
    """Replaces the environment's secret values, and the login and query of any URL, with ***.

    Set `keeps_queries` if the URLs in the text came from its reader or are meant for its reader.
    """
    for secret in _secrets_among(tuple(environment.read().items())):
        text = text.replace(secret, MASK)
    text = _URL_LOGIN.sub(MASK, text)
    return text if keeps_queries else _URL_QUERY.sub(rf"\1{MASK}", text)


def shown(name: str, value: str) -> str:
    """Returns the value of a variable or flag as it may be printed, which may be just ***."""
    if name == _ARGUMENTS:
        words = _arguments(value)
        return " ".join(shown(option, word) if option else word for option, word in words)
    if not is_plain(name, value):
        return MASK
    return _URL_QUERY.sub(rf"\1{MASK}", _URL_LOGIN.sub(MASK, value))


@functools.lru_cache(maxsize=1)
def _secrets_among(variables: tuple[tuple[str, str], ...]) -> list[str]:
    given = [(name, value.strip(_PADDING)) for name, value in variables if name != _ARGUMENTS]
    given += [pair for pair in _arguments(dict(variables).get(_ARGUMENTS, "")) if pair[0]]
    # A value that a plain variable also has is no secret. Otherwise a user's own MODEL_ID=org/name
    # would hide the model's name.
    plain = {value for name, value in given if is_plain(name, value)}
    found: set[str] = set()
    for _, value in given:
        found.update(_credentials_in(value))
        if value not in plain:
            found.add(value)
            found.update(part for part in _parts_of(value) if not any(part in p for p in plain))
    long = [secret for secret in found if len(secret) >= _SHORTEST]
    spellings = {spelling for secret in long for spelling in _spellings_of(secret)}
    return sorted(spellings, key=len, reverse=True)


def _credentials_in(value: str) -> Iterator[str]:
    for login in _URL_LOGIN.findall(value):
        yield login.rpartition(":")[2]
    for _, query in _URL_QUERY.findall(value):
        yield query


def _parts_of(value: str) -> Iterator[str]:
    """Yields the parts of a secret that a library may quote on their own.

    Those are the segments of a URL's path, such as a webhook's token, and the values in JSON.
    """
    for path in _URL_PATH.findall(value):
        yield from (segment for segment in path.split("/") if len(segment) >= _SHORTEST_IN_A_PATH)
    if value.startswith(("{", "[")):
        yield from (text for text, colon in _JSON_VALUE.findall(value) if not colon)


def _spellings_of(secret: str) -> set[str]:
    escaped = quote(secret, safe="", errors="replace")
    spellings = {secret, escaped, unquote(secret), json.dumps(secret)[1:-1], repr(secret)[1:-1]}
    return {spelling for spelling in spellings if len(spelling) >= _SHORTEST}


def _arguments(text: str) -> Iterator[tuple[str, str]]:
    """Splits VLLM_EXTRA_ARGS into pairs of (option, value). An option itself is ("", option)."""
    try:
        words = shlex.split(text)
    except ValueError:
        words = text.split()
    option = "--model"  # as in `vllm serve org/name`
    for word in words:
        if word.startswith("--"):
            name, equals, word = word.partition("=")
            option = name.partition(".")[0]
            yield "", name
            if not equals:
                continue
        yield option, word
