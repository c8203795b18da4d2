"""The interface that the Hub and buckets both implement, and the types that downloads share."""

import threading
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from vllm_worker.store.checksum import Checksum
from vllm_worker.store.listing import Listing, RemoteFile
from vllm_worker.system.environment import is_switched_on

CHUNK = 2**20
Chunks = Generator[bytes, None, None]


@dataclass(frozen=True)
class Access:
    """How to reach the sources: credentials, addresses and the number of connections."""

    token: str | None = field(default=None, repr=False)
    # The owner's variables. They give the Hub's address, offline mode, and a bucket's address and
    # keys.
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    threads: int = 8
    retry_listing: bool = True
    # Called every few seconds of a long download, with the estimated seconds left.
    on_pace: Callable[[float], None] = lambda seconds_left: None

    @property
    def offline(self) -> bool:
        return is_switched_on(self.variables, "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


class BadDownload(Exception):
    """The downloaded bytes are wrong. Fetching the file again may help."""


class NeedsOneStream(Exception):
    """The server ignores range requests, so the file must be read from start to end."""


class Cancelled(Exception):
    """Another file of the same batch failed."""


class Progress:
    """Counts the work that all threads of one transfer have done, and lets it be cancelled."""

    def __init__(self) -> None:
        self.received = 0
        self.steps = 0  # also counts work that receives nothing, such as hashing
        self.cancelled = threading.Event()
        self._lock = threading.Lock()

    def advance(self, received: int = 0) -> None:
        """Counts one step. Raises Cancelled if the transfer was cancelled."""
        if self.cancelled.is_set():
            raise Cancelled
        with self._lock:
            self.received += received
            self.steps += 1


class Source(Protocol):
    def list(self, revision: str) -> Listing: ...

    def read(self, file: RemoteFile, commit: str, start: int, stop: int) -> Chunks:
        """Yields the bytes from `start` to `stop`, unverified.

        A network failure is raised as a WorkerError. An OSError would be taken for a disk failure.
        """

    def read_at_once(self, file: RemoteFile, commit: str, start: int) -> Chunks | None:
        """Yields the bytes from `start` on, by a protocol that manages its own connections (Xet).

        Returns None if there is no such protocol. If it fails, the iterator ends early with no
        error.
        """

    def checksum(self, file: RemoteFile) -> Checksum | None:
        """Returns the checksum that the file probably has, or None if the listing gives none."""

    def is_binding(self, file: RemoteFile) -> bool:
        """Whether a different checksum proves that the bytes are wrong."""

    def vouch(self, file: RemoteFile, commit: str, found: str | None) -> None:
        """Raises unless a download with the digest `found` can be accepted as this file.

        `found` is None if no checksum was computed.
        """

    def explain_failure(self, commit: str) -> None:
        """Raises a more exact error, if the source knows why a download failed."""


def matches(source: Source, file: RemoteFile, path: Path) -> bool | None:
    """Whether the file at `path` is this remote file. None if no checksum can decide that."""
    checksum = source.checksum(file)
    if checksum is None:
        return None
    if checksum.fits(path):
        return True
    return False if source.is_binding(file) else None
