"""What the Hub and buckets have in common, and the progress of a batch of files."""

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


class BadDownload(Exception):
    """The bytes on disk are not the file; fetching it again may help."""


class NeedsOneStream(Exception):
    """The server ignores ranges."""


class Cancelled(Exception):
    """Another file of the same batch failed."""


class Progress:
    def __init__(self) -> None:
        self.received = 0
        self.steps = 0  # also counts work that receives nothing, such as hashing
        self.cancelled = threading.Event()
        self._lock = threading.Lock()

    def advance(self, received: int = 0) -> None:
        if self.cancelled.is_set():
            raise Cancelled
        with self._lock:
            self.received += received
            self.steps += 1


class Source(Protocol):
    def list(self, revision: str) -> Listing: ...

    def read(self, file: RemoteFile, commit: str, start: int, stop: int) -> Chunks:
        """A span's bytes, unverified. The network's faults are WorkerErrors, never OSErrors."""

    def read_at_once(self, file: RemoteFile, commit: str, start: int) -> Chunks | None:
        """All from `start` on, by a protocol that spreads itself over connections, if there is one.

        It just ends where that fails.
        """

    def checksum(self, file: RemoteFile) -> Checksum | None:
        """What the file is likely to have. None if the listing has nothing to go by."""

    def is_binding(self, file: RemoteFile) -> bool:
        """Whether bytes with another checksum are sure not to be the file."""

    def vouch(self, file: RemoteFile, commit: str, found: str | None) -> None:
        """Raises unless a download with this digest, or with none, may be taken for the file."""

    def explain_failure(self, commit: str) -> None:
        """Raises, if the source knows a better reason why a download failed."""


def matches(source: Source, file: RemoteFile, path: Path) -> bool | None:
    """Whether a file of the right size is this one. None if there is no checksum to tell."""
    if (checksum := source.checksum(file)) is None:
        return None
    if checksum.fits(path):
        return True
    return False if source.is_binding(file) else None
