"""Tells whether a file was written to while the engine read it.

On a volume of objects a rename is a copy. Two copies to one name can leave a hole in a file of the
right size, and another host's writes may not show in its times. So there each copy is counted, by
empty files that are never written again: a new name is found even where all else is stale.
"""

import contextlib
import hashlib
import itertools
import os
from dataclasses import dataclass
from pathlib import Path

from vllm_worker.store.checksum import Checksum
from vllm_worker.store.verify.markers import RECORDS
from vllm_worker.system.disk import has_true_files

_COUNTS = Path(RECORDS, "copies-v1")


@dataclass(frozen=True)
class Sighting:
    path: Path
    checksum: Checksum | None
    copies: int
    size: int = -1
    mtime_ns: int = 0
    ctime_ns: int = 0

    def is_like(self, other: "Sighting") -> bool:
        return (self.copies, self.size, self.mtime_ns) == (other.copies, other.size, other.mtime_ns)

    def still_holds(self) -> bool:
        now = sight(self.path)
        if not now.is_like(self):
            return False
        if now.ctime_ns == self.ctime_ns or not self.checksum:
            return True
        # A write that set its time back, or only a new owner, as Kubernetes gives a volume's files.
        try:
            return self.checksum.fits(self.path)
        except OSError:
            return False


def sight(path: Path, checksum: Checksum | None = None) -> Sighting:
    copies = _count(path)
    try:
        with path.open("rb", buffering=0) as file:  # which makes a network mount ask again
            status = os.fstat(file.fileno())
    except OSError:
        return Sighting(path, checksum, copies)
    return Sighting(path, checksum, copies, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def move_into_place(source: Path, target: Path) -> None:
    if has_true_files(source.parent):
        source.replace(target)
        return
    # Before, for a reader that ends during the copy, and after, for one that began during it.
    _add_one(target)
    try:
        source.replace(target)
    finally:
        with contextlib.suppress(OSError):
            _add_one(target)


def _tally(path: Path) -> Path:
    real = Path(os.path.realpath(path))
    home = next((p for p in real.parents if p.name.startswith("models--")), real.parent)
    return home / _COUNTS / hashlib.sha256(bytes(real.relative_to(home))).hexdigest()[:32]


def _count(path: Path) -> int:
    tally = _tally(path)
    return next(n for n in itertools.count() if not os.path.exists(f"{tally}.{n}"))


def _add_one(path: Path) -> None:
    tally = _tally(path)
    tally.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{tally}.{_count(path)}").write_bytes(b"")
