"""Detects a damaged file from its size and structure, without reading weight data."""

import json
import os
import stat
from pathlib import Path
from typing import BinaryIO

from vllm_worker.system.text import parse_loose_json

_LFS_POINTER = b"version https://git-lfs"
_LARGEST_HEADER = 100_000_000  # the safetensors library's own limit
_LARGEST_PARSED_JSON = 1_000_000
_ZIP_END, _ZIP_TAIL = b"PK\x05\x06", 1024
_NEVER_EMPTY = (".json", ".safetensors", ".bin", ".pt", ".model", ".jinja", ".tiktoken", ".txt")


def find_damage(name: str, path: Path, expected_size: int | None = None) -> str | None:
    """Returns what is wrong with the file, or None.

    The text continues a sentence that starts with the file's name, such as "is cut short".
    """
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return "is not a regular file"
        with path.open("rb", buffering=0) as file:
            return _content_damage(name, file, status.st_size, expected_size)
    except FileNotFoundError:
        return "is a dead link" if os.path.islink(path) else "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def _content_damage(name: str, file: BinaryIO, size: int, expected_size: int | None) -> str | None:
    start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        return "is a Git LFS pointer, not the file itself"
    if expected_size is not None and size != expected_size:
        return f"has {size} bytes instead of {expected_size}"
    if size == 0:
        return "is empty" if expected_size is None and name.endswith(_NEVER_EMPTY) else None
    if name.endswith(".safetensors"):
        return _safetensors_damage(file, size, int.from_bytes(start[:8], "little"))
    if name.endswith(".json"):
        return _json_damage(file, size)
    if name.endswith((".bin", ".pt")) and start.startswith(b"PK"):
        file.seek(max(0, size - _ZIP_TAIL))
        return None if _ZIP_END in file.read(_ZIP_TAIL) else "is cut short"
    return None


def _safetensors_damage(file: BinaryIO, size: int, header_size: int) -> str | None:
    if header_size > min(size - 8, _LARGEST_HEADER):
        return "has no valid safetensors header"
    file.seek(8)
    try:
        header = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        ends = [tensor["data_offsets"][1] for tensor in header.values()]
        expected = 8 + header_size + max(ends, default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return "has no valid safetensors header"
    return None if size == expected else f"has {size} bytes, but its header describes {expected}"


def _json_damage(file: BinaryIO, size: int) -> str | None:
    file.seek(0)
    if size > _LARGEST_PARSED_JSON and json.detect_encoding(file.read(4)) == "utf-8":
        # Parsing a vocabulary would take longer than all other checks together.
        file.seek(size - 64)
        return None if file.read(64).rstrip().endswith((b"}", b"]")) else "is cut short"
    file.seek(0)
    try:
        parse_loose_json(file.read())
    except (ValueError, RecursionError) as error:
        return f"is not valid JSON ({error})"
    return None
