"""Markers: small files that record the result of hashing a file, so it is hashed only once.

A marker is valid until its file is written to or replaced. Markers are not written atomically,
because a broken or lost marker only means that the file is hashed again.

On a volume that is backed by an object store, a file can change and keep its size and times. No
marker counts as proof there.
"""

import contextlib
import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vllm_worker.store.checksum import Checksum
from vllm_worker.system.disk import has_true_files, is_on_fuse, remove

RECORDS = ".vllm-worker"
_SHARED, _LOCAL = Path(RECORDS, "verified-v1"), Path("verified", "v1")


@dataclass(frozen=True)
class Stamp:
    """Identifies one version of a file.

    The inode and the device are left out, because they differ between hosts that share a volume.
    """

    size: int
    mtime_ns: int
    ctime_ns: int  # unlike the mtime, no tool can set it back


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class KnownFile:
    """A file on disk, and the checksum that it should have."""

    path: Path  # with all links resolved
    checksum: Checksum
    home: Path | None  # the repo or folder that holds both the file and its marker
    blob: str


def known_file(path: Path, checksum: Checksum, home: Path | None, blob: str) -> KnownFile:
    home = Path(os.path.realpath(home)) if home else None
    return KnownFile(Path(os.path.realpath(path)), checksum, home, blob)


def noted_checksum(home: Path, blob: str) -> Checksum | None:
    """Returns the checksum that the file had when it was fetched.

    This is the only record that a bucket's ETag was confirmed to be a hash.
    """
    try:
        fields = _read(home / _SHARED / blob)["checksum"]
        return Checksum(fields["kind"], str(fields["digest"]), int(fields["part_size"]))
    except (LookupError, TypeError, ValueError):
        return None


@dataclass(frozen=True)
class Markers:
    local_dir: Path | None = None  # for files on disks that cannot be written

    def recall(self, file: KnownFile, stamp: Stamp) -> bool | None:
        """Whether the file had the right checksum when it had this stamp.

        None if that is not known.
        """
        for place in filter(None, (_shared_place(file), self._local_place(file))):
            found = _read(place)
            for is_sound in (True, False):
                if found == _marker(file, stamp, is_sound):
                    return is_sound
        return None

    def note(self, file: KnownFile, stamp: Stamp, *, is_sound: bool) -> None:
        shared, local = _shared_place(file), self._local_place(file)
        if local:
            remove(local)
        # A failure is not shared with other hosts, because this host's mount may have caused it.
        if shared and is_sound:
            with contextlib.suppress(OSError):
                shared.parent.mkdir(parents=True, exist_ok=True)
                # A marker with no stamp proves nothing, but still records a bucket's checksum.
                trusted_stamp = stamp if has_true_files(shared.parent) else None
                _write(shared, _marker(file, trusted_stamp, True))
                return
        with contextlib.suppress(OSError):
            # A read-only FUSE mount may be backed by an object store. Only a write could tell, so
            # it gets no marker of success.
            if local and not (is_sound and is_on_fuse(file.path)):
                local.parent.mkdir(parents=True, exist_ok=True)
                _write(local, _marker(file, stamp, is_sound))

    def note_fetched(self, file: KnownFile) -> None:
        with contextlib.suppress(OSError):
            self.note(file, stamp_of(file.path), is_sound=True)

    def _local_place(self, file: KnownFile) -> Path | None:
        name = hashlib.sha256(bytes(file.path)).hexdigest()
        return self.local_dir / _LOCAL / name if self.local_dir else None


def _shared_place(file: KnownFile) -> Path | None:
    return file.home / _SHARED / file.blob if file.home else None


def _marker(file: KnownFile, stamp: Stamp | None, is_sound: bool) -> dict[str, object]:
    return {
        # Relative, because a pod and a worker mount one volume at different paths.
        "file": os.path.relpath(file.path, file.home or "/"),
        "checksum": asdict(file.checksum),
        "stamp": asdict(stamp) if stamp else None,
        "is_sound": is_sound,
    }


def _write(place: Path, marker: dict[str, object]) -> None:
    # An unchanged marker is not rewritten, because other workers may be reading it.
    if _read(place) != marker:
        place.write_text(json.dumps(marker))


def _read(place: Path) -> Any:
    try:
        return json.loads(place.read_bytes())
    except (OSError, ValueError):
        return None
