"""The kinds of checksum that the Hub and buckets give for a file, and how to compute them."""

import hashlib
import os
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

_BLOCK_BYTES = 8 * 2**20


class Hasher(Protocol):
    def update(self, data: bytes, /) -> None: ...
    def hexdigest(self) -> str: ...


def _md5(data: bytes = b"") -> "hashlib._Hash":
    return hashlib.md5(data, usedforsecurity=False)


class _MultipartMd5:
    """Computes the ETag of a multipart S3 upload: the MD5 of the MD5s of its parts."""

    def __init__(self, part_size: int) -> None:
        self._part_size, self._room = part_size, 0
        self._parts: list[hashlib._Hash] = []

    def update(self, data: bytes, /) -> None:
        rest = memoryview(data)
        while rest:
            if not self._room:
                self._parts.append(_md5())
                self._room = self._part_size
            taken, rest = rest[: self._room], rest[self._room :]
            self._parts[-1].update(taken)
            self._room -= len(taken)

    def hexdigest(self) -> str:
        digests = b"".join(part.digest() for part in self._parts)
        return f"{_md5(digests).hexdigest()}-{len(self._parts)}"


@dataclass(frozen=True)
class Checksum:
    kind: Literal["sha256", "git", "md5"]
    digest: str
    part_size: int = 0  # above 0 only for the MD5 of a multipart upload

    def hasher(self, size: int) -> Hasher:
        if self.kind == "md5":
            return _MultipartMd5(self.part_size) if self.part_size else _md5()
        hasher = hashlib.sha256() if len(self.digest) == 64 else hashlib.sha1(usedforsecurity=False)
        if self.kind == "git":
            hasher.update(b"blob %d\0" % size)
        return hasher

    def fits(self, path: Path, readers: int = 2) -> bool:
        """Whether the file has this checksum. `readers` threads read ahead of the hashing."""
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            hasher = self.hasher(size)
            for block in _blocks(file.fileno(), size, readers):
                hasher.update(block)
        return hasher.hexdigest() == self.digest


def hub_checksum(digest: str, *, is_git: bool) -> Checksum | None:
    """Returns None if `digest` is not a SHA-1 or a SHA-256."""
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", digest):
        return None
    return Checksum("git" if is_git else "sha256", digest)


def _blocks(descriptor: int, size: int, readers: int) -> Iterator[bytes]:
    if size <= _BLOCK_BYTES:
        yield _block(descriptor, 0, size)
        return
    coming: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(readers) as pool:
        for start in range(0, size, _BLOCK_BYTES):
            coming.append(pool.submit(_block, descriptor, start, min(_BLOCK_BYTES, size - start)))
            if len(coming) > readers:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


def _block(descriptor: int, start: int, count: int) -> bytes:
    block = os.pread(descriptor, count, start)
    # A network file system may give less than was asked for.
    while len(block) < count:
        more = os.pread(descriptor, count - len(block), start + len(block))
        if not more:
            break
        block += more
    return block
