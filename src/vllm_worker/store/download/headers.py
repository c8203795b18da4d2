"""Reads the header of a safetensors file, from disk or with a range request."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from vllm_worker.store.download import retries
from vllm_worker.store.download.source import Source
from vllm_worker.store.listing import RemoteFile

_USUAL_BYTES = 2**17
_LARGEST_BYTES = 100_000_000  # the safetensors library's own limit


def _header(read: Callable[[int], bytes]) -> bytes:
    """Returns the header and the 8 bytes before it that give its length.

    `read` returns the first bytes of the file. Raises ValueError if there is no valid header.
    """
    start = read(_USUAL_BYTES)
    length = 8 + int.from_bytes(start[:8], "little")
    if len(start) < length <= _LARGEST_BYTES:
        start = read(length)
    if len(start) < length:
        raise ValueError("no safetensors header")
    return start[:length]


def local_header(path: Path) -> bytes:
    def read(count: int) -> bytes:
        with path.open("rb") as file:
            return file.read(count)

    return _header(read)


def remote_header(source: Source, file: RemoteFile, commit: str) -> bytes:
    """No checksum covers these bytes. May also raise WorkerError or NeedsOneStream."""

    def read(count: int) -> bytes:
        with closing(source.read(file, commit, 0, min(count, file.size))) as chunks:
            return b"".join(chunks)

    return _header(lambda count: retries.retrying(lambda: read(count)))
