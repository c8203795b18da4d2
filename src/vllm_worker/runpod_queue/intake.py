"""Cuts the platform's reply into jobs, so that one which cannot be read harms no other."""

import asyncio
import contextlib
import json
import re
from collections.abc import Mapping, Sequence

import msgspec

_READ_AT_ONCE_BYTES = 100_000
_Text = msgspec.Raw | bytes
_Members = dict[str, msgspec.Raw]
_split = msgspec.json.Decoder(list[_Members] | _Members).decode
_TOKEN = re.compile(rb'("[^"\\]*+(?:\\.[^"\\]*+)*+")(\s*:)?|[\[\]{}]', re.DOTALL)


class Unread:
    """A job's input that is large or faulty, as JSON text. Its job reads it, within its limits."""

    def __init__(self, text: bytes) -> None:
        self._text = text
        self.size = len(text)

    def take(self) -> bytes:
        text, self._text = self._text, b""
        return text


async def read_jobs(reply: bytes) -> list[dict[str, object]]:
    jobs: Sequence[Mapping[str, _Text]] | _Members
    try:
        jobs = _split(reply)
    except (msgspec.DecodeError, ValueError, RecursionError):
        try:
            jobs = await asyncio.to_thread(split_unchecked, reply)
        except ValueError:
            jobs = [{}]  # logged as a job without an id
    return [_read(members) for members in ([jobs] if isinstance(jobs, dict) else jobs)]


def _read(members: Mapping[str, _Text]) -> dict[str, object]:
    job: dict[str, object] = {}
    for name, text in members.items():
        if name == "input":
            job[name] = Unread(bytes(text))
        if len(text) <= _READ_AT_ONCE_BYTES:
            with contextlib.suppress(ValueError, RecursionError):
                job[name] = json.loads(bytes(text))
    return job


def split_unchecked(reply: bytes) -> list[dict[str, bytes]]:
    """Each job's members as text. It goes by brackets alone, at any depth."""
    level = 2 if reply.lstrip().startswith(b"[") else 1
    jobs: list[dict[str, bytes]] = [{}]
    depth, name, start = 0, None, 0
    for token in _TOKEN.finditer(reply):
        if token[1] is None and token[0] in b"[{":
            depth += 1
            continue
        closes = token[1] is None
        if depth == level and (closes or token[2]):
            if name is not None:
                jobs[-1][name] = reply[start : token.start()].strip().removesuffix(b",")
            name, start = None if closes else json.loads(token[1]), token.end()
            if closes:
                jobs.append({})
        depth -= closes
    return [job for job in jobs if job]
