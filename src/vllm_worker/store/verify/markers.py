"""Notes of what hashing a file showed. Each holds only until that file is written to or replaced.

A marker is written in place: one that is torn or lost only costs reading the file again.
On a volume of objects a file can change and keep its stamp, so no marker vouches for one there.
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
    """Has no inode and no device, since those differ between the hosts that share a volume."""

    size: int
    mtime_ns: int
    ctime_ns: int  # unlike the other time, no tool can set it back


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class KnownFile:
    path: Path  # with no link in it
    checksum: Checksum
    home: Path | None  # the repo or folder whose records go wherever the file goes
    blob: str


def known_file(path: Path, checksum: Checksum, home: Path | None, blob: str) -> KnownFile:
    home = Path(os.path.realpath(home)) if home else None
    return KnownFile(Path(os.path.realpath(path)), checksum, home, blob)


def noted_checksum(home: Path, blob: str) -> Checksum | None:
    """What the file had when it was fetched. Only then is a bucket's ETag proven to be a hash."""
    try:
        fields = _read(home / _SHARED / blob)["checksum"]
        return Checksum(fields["kind"], str(fields["digest"]), int(fields["part_size"]))
    except (LookupError, TypeError, ValueError):
        return None


@dataclass(frozen=True)
class Markers:
    local_dir: Path | None = None  # for files on disks that cannot be written

    def recall(self, file: KnownFile, stamp: Stamp) -> bool | None:
        """Whether the file was sound when it last had this stamp. None if that is not known."""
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
        # Bad bytes may be the doing of this host's mount, so other hosts judge for themselves.
        if shared and is_sound:
            with contextlib.suppress(OSError):
                shared.parent.mkdir(parents=True, exist_ok=True)
                # With no stamp, it still gives a bucket's checksum.
                _write(
                    shared, _marker(file, stamp if has_true_files(shared.parent) else None, True)
                )
                return
        with contextlib.suppress(OSError):
            # A mount that cannot be written cannot be tried either, and may be of objects.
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


def _marker(file: KnownFile, stamp: Stamp | None, is_sound: bool) -> dict[str, Any]:
    return {
        # Relative, because a pod and a worker mount one volume at different paths.
        "file": os.path.relpath(file.path, file.home or "/"),
        "checksum": asdict(file.checksum),
        "stamp": asdict(stamp) if stamp else None,
        "is_sound": is_sound,
    }


def _write(place: Path, marker: dict[str, Any]) -> None:
    # Other workers may be reading the checksum in it.
    if _read(place) != marker:
        place.write_text(json.dumps(marker))


def _read(place: Path) -> Any:
    try:
        return json.loads(place.read_bytes())
    except (OSError, ValueError):
        return None
