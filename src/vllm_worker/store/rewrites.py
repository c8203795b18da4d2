"""Detects that a file was written to while the engine read it.

Size and modification time are not enough on a volume that is backed by an object store. There, a
rename is a copy, and two copies to one name can leave a hole in a file of the right size. Another
host's writes may also not show in the file's times.

On such a volume, every copy is therefore counted by creating a new, empty file. A lookup of a new
name gets a fresh answer even when the mount's cached attributes are stale.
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
    """The state of a file at one moment."""

    path: Path
    checksum: Checksum | None
    copies: int
    size: int = -1
    mtime_ns: int = 0
    ctime_ns: int = 0

    def is_like(self, other: "Sighting") -> bool:
        return (self.copies, self.size, self.mtime_ns) == (other.copies, other.size, other.mtime_ns)

    def still_holds(self) -> bool:
        """Whether the file is unchanged since this sighting."""
        now = sight(self.path)
        if not now.is_like(self):
            return False
        if now.ctime_ns == self.ctime_ns or not self.checksum:
            return True
        # Only the ctime changed. Either a writer restored the mtime, or the file got a new owner,
        # which Kubernetes does to a volume's files. The checksum tells which.
        try:
            return self.checksum.fits(self.path)
        except OSError:
            return False


def sight(path: Path, checksum: Checksum | None = None) -> Sighting:
    copies = _count(path)
    try:
        with path.open("rb", buffering=0) as file:  # opening makes a network mount refresh
            status = os.fstat(file.fileno())
    except OSError:
        return Sighting(path, checksum, copies)
    return Sighting(path, checksum, copies, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def move_into_place(source: Path, target: Path) -> None:
    """Renames `source` to `target`. Where a rename is really a copy, it also counts the copy."""
    if has_true_files(source.parent):
        source.replace(target)
        return
    # The count before the copy warns a reader that finishes during the copy. The count after it
    # warns a reader that started during the copy.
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
