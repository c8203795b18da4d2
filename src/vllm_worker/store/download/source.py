"""What the Hub and buckets have in common: ranged reads, bounded retries, progress."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from vllm_worker.environment import is_switched_on
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.listing import Listing, RemoteFile

logger = logging.getLogger(__name__)
T = TypeVar("T")

CHUNK = 2**20
RETRY_DELAYS = (0.5, 1.0, 3.0)
_LONGEST_RETRY_AFTER = 60


@dataclass(frozen=True)
class Access:
    token: str | None = field(default=None, repr=False)
    # The owner's, for the Hub's address, offline mode, and a bucket's address and keys.
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    threads: int = 8
    retry_listing: bool = True
    # Told, every few seconds of a long download, how many more it will take.
    on_pace: Callable[[float], None] = lambda seconds_left: None

    @property
    def offline(self) -> bool:
        return is_switched_on(self.variables, "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


class RateLimited(WorkerError):
    retry_after = 0.0


class BadDownload(Exception):
    """The bytes on disk are not the file; fetching it again may help."""


class Cancelled(Exception):
    """Another file of the same batch failed."""


class Progress:
    def __init__(self) -> None:
        self.received = 0
        self.steps = 0  # also counts work that receives nothing, such as hashing
        self.cancelled = False
        self._lock = threading.Lock()

    def advance(self, received: int = 0) -> None:
        if self.cancelled:
            raise Cancelled
        with self._lock:
            self.received += received
            self.steps += 1


class Hasher(Protocol):
    def update(self, data: bytes, /) -> None: ...
    def hexdigest(self) -> str: ...


class Source(Protocol):
    def list(self, revision: str) -> Listing: ...

    def download(self, file: RemoteFile, commit: str, path: Path, progress: Progress) -> None:
        """Write the verified file to `path`. An OSError is always the disk's, not the network's."""

    def read_start(self, file: RemoteFile, commit: str) -> bytes:
        """The first CHUNK bytes, unverified."""

    def matches(self, file: RemoteFile, path: Path) -> bool | None:
        """Whether a file of the right size is this one. None if there is no checksum to tell."""


def _pause_or_raise(error: WorkerError, failures: int) -> None:
    if error.blame is not Blame.HOST or failures >= len(RETRY_DELAYS):
        raise error
    asked = error.retry_after if isinstance(error, RateLimited) else 0
    delay = max(RETRY_DELAYS[failures] * random.uniform(1, 1.3), min(asked, _LONGEST_RETRY_AFTER))
    logger.warning("%s Trying again in %.1f s.", error.message, delay)
    time.sleep(delay)


def retrying(attempt: Callable[[], T]) -> T:
    failures = 0
    while True:
        try:
            return attempt()
        except WorkerError as error:
            _pause_or_raise(error, failures)
            failures += 1


def copy_range(
    read_from: Callable[[int], Generator[bytes, None, None]],
    span: range,
    descriptor: int,
    hasher: Hasher | None,
    progress: Progress,
) -> None:
    """Copy a span of a remote file to the same span on disk, resuming where a connection broke."""
    position, failures = span.start, 0
    while position < span.stop:
        resumed_at = position
        try:
            with closing(read_from(position)) as chunks:
                for chunk in chunks:
                    if position + len(chunk) > span.stop:
                        raise BadDownload("the server sent more bytes than it listed")
                    written = 0
                    while written < len(chunk):
                        written += os.pwrite(descriptor, chunk[written:], position + written)
                    if hasher:
                        hasher.update(chunk)
                    position += written
                    progress.advance(written)
        except WorkerError as error:
            # Real headway earns fresh retries, which still leaves them bounded by the file's size.
            failures = 0 if position - resumed_at >= CHUNK else failures
            progress.advance()
            _pause_or_raise(error, failures)
            failures += 1
        else:
            if position < span.stop:
                raise BadDownload("the server sent fewer bytes than it listed")


def hash_file(path: Path, hasher: Hasher, progress: Progress) -> str:
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(CHUNK):
            hasher.update(chunk)
            progress.advance()
    return hasher.hexdigest()
