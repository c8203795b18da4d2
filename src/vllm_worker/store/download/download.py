"""Downloads one file over several connections, and hashes it as it grows."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import closing

from vllm_worker.errors import WorkerError
from vllm_worker.store.cache.partial import Partial
from vllm_worker.store.download import retries
from vllm_worker.store.download.source import (
    CHUNK,
    BadDownload,
    Chunks,
    NeedsOneStream,
    Progress,
    Source,
)
from vllm_worker.store.listing import RemoteFile

logger = logging.getLogger(__name__)

_RECORD_EVERY = 8 * CHUNK
_TICK_SECONDS = 0.25


class Download:
    def __init__(
        self, source: Source, file: RemoteFile, commit: str, partial: Partial, progress: Progress
    ) -> None:
        self._source, self._file, self._commit = source, file, commit
        self._partial, self._progress = partial, progress
        self.checksum = source.checksum(file)
        self._hasher = self.checksum.hasher(file.size) if self.checksum else None
        self._hashed = self._recorded = 0
        self._has_failed = False

    def run(self, connections: Executor, on_queued: Callable[[], None]) -> str | None:
        """Downloads the file, and returns its digest if the source has a checksum for it.

        `on_queued` is called once all its pieces are queued, so that the next file can queue its
        own.
        """
        partial = self._partial
        self._progress.advance(sum(partial.done))
        stream = self._source.read_at_once(self._file, self._commit, self._first_gap())
        if (stream) is not None:
            self._take(stream)
        unfinished = [i for i, span in enumerate(partial.spans) if partial.done[i] < len(span)]
        jobs = {connections.submit(self._fetch, index, index) for index in unfinished}
        on_queued()
        try:
            self._follow(jobs)
        except NeedsOneStream:
            self._has_failed = False
            self._follow({connections.submit(self._fetch, 0, len(partial.spans) - 1)})
        self._hash()
        return self._hasher.hexdigest() if self._hasher else None

    def _take(self, stream: Chunks) -> None:
        position = self._first_gap()
        with closing(stream):
            for chunk in stream:
                position = self._write(chunk, position, self._file.size)
                self._keep_up()

    def _follow(self, jobs: set[Future[None]]) -> None:
        """Waits for the pieces, and meanwhile hashes what has arrived."""
        try:
            while jobs:
                finished, jobs = wait(jobs, _TICK_SECONDS, FIRST_COMPLETED)
                for job in finished:
                    job.result()
                self._keep_up()
        finally:
            self._has_failed = bool(jobs)
            # All writers must end before the file is closed, because another file could then get
            # the same descriptor.
            wait([job for job in jobs if not job.cancel()])

    def _keep_up(self) -> None:
        done = sum(self._partial.done)
        if done - self._recorded >= _RECORD_EVERY:
            self._partial.record()
            self._recorded = done
        self._hash()

    def _first_gap(self, first: int = 0, last: int | None = None) -> int:
        """Returns the offset of the first missing byte in these pieces, or their end."""
        spans, done = self._partial.spans, self._partial.done
        for index in range(first, len(spans) if last is None else last + 1):
            if done[index] < len(spans[index]):
                return spans[index].start + done[index]
        return self._file.size if last is None else spans[last].stop

    def _hash(self) -> None:
        """Hashes the new bytes by reading them back. They are still in the page cache."""
        end = self._first_gap()
        while self._hasher and self._hashed < end:
            data = os.pread(self._partial.descriptor, min(CHUNK, end - self._hashed), self._hashed)
            if not data:
                raise BadDownload("a part that was on record is not on disk")
            self._hasher.update(data)
            self._hashed += len(data)
            self._progress.advance()

    def _fetch(self, first: int, last: int) -> None:
        """Downloads the pieces `first` to `last`. After a broken connection, it resumes there."""
        stop, failures = self._partial.spans[last].stop, 0
        while (position := self._first_gap(first, last)) < stop:
            resumed_at = position
            self._progress.advance()
            try:
                with closing(self._source.read(self._file, self._commit, position, stop)) as chunks:
                    for chunk in chunks:
                        position = self._write(chunk, position, stop)
                        if self._has_failed:
                            return
            except WorkerError as error:
                if self._has_failed:
                    return
                if not retries.is_temporary(error):
                    raise
                # Receiving a whole chunk resets the count, so the file's size bounds the retries.
                failures = 0 if position - resumed_at >= CHUNK else failures
                retries.pause_or_raise(error, failures, retries.TRANSFER_DELAYS, self._progress)
                failures += 1
            else:
                if position < stop:
                    raise BadDownload("the server sent fewer bytes than it listed")

    def _write(self, chunk: bytes, position: int, stop: int) -> int:
        partial, end = self._partial, position + len(chunk)
        if end > stop:
            raise BadDownload("the server sent more bytes than it listed")
        written = 0
        while written < len(chunk):
            written += os.pwrite(partial.descriptor, chunk[written:], position + written)
        piece, gained = len(partial.spans[0]), 0
        for index in range(position // piece, (end - 1) // piece + 1):
            count = min(end - partial.spans[index].start, len(partial.spans[index]))
            gained += max(0, count - partial.done[index])
            partial.done[index] = max(count, partial.done[index])
        self._progress.advance(gained)
        return end
