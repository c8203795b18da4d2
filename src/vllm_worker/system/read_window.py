"""Keeps the page cache filled for a bounded distance ahead of a reader whose order is known.

A mapped file is otherwise read a few pages at a time, each after the last one has come. On a
network volume, that uses a small part of the link's speed.
"""

import bisect
import contextlib
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass

_BLOCK_BYTES = 8 * 2**20
_READERS = 8


@dataclass(frozen=True)
class Span:
    path: str
    start: int
    size: int


class ReadWindow(contextlib.AbstractContextManager["ReadWindow"]):
    """A position counts the bytes of all the spans before it, in their order.

    Nothing depends on these reads: whoever uses the bytes reads them again, and gets any error.
    """

    def __init__(self, spans: Iterable[Span], width: int) -> None:
        self._blocks = _blocks_of(spans)
        self._starts = [0]
        for block in self._blocks:
            self._starts.append(self._starts[-1] + block.size)
        self._width = width
        self._next = self._released = self._reach = 0
        self._changed = threading.Condition()
        self._readers = [threading.Thread(target=self._read, daemon=True) for _ in range(_READERS)]
        for reader in self._readers:
            reader.start()

    def move_to(self, start: int, end: int) -> None:
        """The bytes between these positions are needed now. Those before them are not read."""
        with self._changed:
            self._next = max(self._next, bisect.bisect_right(self._starts, start) - 1)
            self._reach = end + self._width
            self._changed.notify_all()

    def release_before(self, position: int) -> None:
        """Drops whole blocks from the page cache. Pages that a process has mapped stay."""
        while self._released < len(self._blocks) and self._starts[self._released + 1] <= position:
            block = self._blocks[self._released]
            with contextlib.suppress(OSError), open(block.path, "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), block.start, block.size, os.POSIX_FADV_DONTNEED)
            self._released += 1

    def wait(self) -> None:
        """Waits until all that is in reach has been read. The window then moves no further."""
        with self._changed:
            del self._blocks[bisect.bisect_left(self._starts, self._reach) :]
            self._changed.notify_all()
        for reader in self._readers:
            reader.join()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._reach = 0
        self.wait()

    def _take(self) -> Span | None:
        with self._changed:
            while self._next < len(self._blocks):
                if self._starts[self._next] < self._reach:
                    self._next += 1
                    return self._blocks[self._next - 1]
                self._changed.wait()
        return None

    def _read(self) -> None:
        buffer = memoryview(bytearray(_BLOCK_BYTES))
        for block in iter(self._take, None):
            with contextlib.suppress(OSError), open(block.path, "rb") as file:
                file.seek(block.start)
                file.readinto(buffer[: block.size])


def _blocks_of(spans: Iterable[Span]) -> list[Span]:
    """Joins spans that follow each other in a file, and cuts the result into blocks."""
    runs: list[Span] = []
    for span in spans:
        last = runs[-1] if runs else None
        if last and (last.path, last.start + last.size) == (span.path, span.start):
            runs[-1] = Span(last.path, last.start, last.size + span.size)
        else:
            runs.append(span)
    return [
        Span(run.path, run.start + offset, min(_BLOCK_BYTES, run.size - offset))
        for run in runs
        for offset in range(0, run.size, _BLOCK_BYTES)
    ]
