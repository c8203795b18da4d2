"""A file in mid-download: a private folder with its bytes and a record of how far each piece is.

Nothing here takes or removes what another worker may still be writing. On a volume that is backed
by objects, a live download looks exactly like an abandoned one.
"""

import contextlib
import os
import struct
import time
from collections.abc import Callable
from pathlib import Path

from vllm_worker.store.listing import RemoteFile
from vllm_worker.system.disk import PRIVATE_SUFFIX, list_folder, read_text, remove
from vllm_worker.system.processes import has_ended, process_mark

PIECE = 16 * 2**20
_DATA, _RECORD, _OWNER = "data", "pieces-v1", "owner"
_ABANDONED_SECONDS = 24 * 3600


class Partial:
    def __init__(self, scratch: Path, file: RemoteFile, *, resume: bool) -> None:
        self.folder = scratch / f".{os.urandom(8).hex()}.{file.blob}{PRIVATE_SUFFIX}"
        self.path = self.folder / _DATA
        self.spans = [range(at, min(at + PIECE, file.size)) for at in range(0, file.size, PIECE)]
        self.done = [0] * len(self.spans)  # bytes, from the start of each span
        others = partials_of(scratch, file) if resume else []
        best = max(others, key=lambda other: sum(self._recorded(other)), default=None)
        if best and _is_free(best):
            with contextlib.suppress(OSError):  # another worker was quicker
                best.rename(self.folder)
                self.done = self._recorded(self.folder)
        self.folder.mkdir(exist_ok=True)
        (self.folder / _OWNER).write_text(process_mark())
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        if best and not any(self.done):
            self._copy(best)

    def _recorded(self, folder: Path) -> list[int]:
        with contextlib.suppress(OSError, struct.error):
            done = struct.unpack(f"<{len(self.spans)}I", (folder / _RECORD).read_bytes())
            return [min(count, len(span)) for count, span in zip(done, self.spans, strict=True)]
        return [0] * len(self.spans)

    def _copy(self, other: Path) -> None:
        with contextlib.suppress(OSError), (other / _DATA).open("rb", buffering=0) as source:
            for index, count in enumerate(self._recorded(other)):
                start = self.spans[index].start
                data = os.pread(source.fileno(), count, start)
                self.done[index] = os.pwrite(self.descriptor, data, start)

    def record(self) -> None:
        """Written in place: a torn record only costs a checksum that fails."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.folder / _RECORD, os.O_WRONLY | os.O_CREAT, 0o666)
            with open(descriptor, "wb") as file:
                file.write(struct.pack(f"<{len(self.done)}I", *self.done))
            os.utime(self.folder)  # release 0.1.0 sweeps away what is 30 s old

    def close(self) -> None:
        if self.descriptor >= 0:
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)

    def leave(self, *, keep: bool) -> None:
        with contextlib.suppress(OSError):
            self.close()
        if keep and any(self.done):
            self.record()
            remove(self.folder / _OWNER)
        else:
            remove(self.folder)


def _privates(scratch: Path) -> list[Path]:
    return [path for path in list_folder(scratch) if path.name.endswith(PRIVATE_SUFFIX)]


def partials_of(scratch: Path, file: RemoteFile) -> list[Path]:
    return [path for path in _privates(scratch) if f".{file.blob}." in path.name]


def _is_free(folder: Path) -> bool:
    names = {path.name for path in list_folder(folder)}
    if _OWNER not in names:
        return _RECORD in names
    return has_ended(read_text(folder / _OWNER) or "")


def bytes_on_disk(scratch: Path, files: list[RemoteFile]) -> int:
    """The room that these files' own partial downloads take, and will give back."""
    blobs, total = {file.blob for file in files}, 0
    for path in _privates(scratch):
        if blobs.intersection(path.name.split(".")) and _is_free(path):
            with contextlib.suppress(OSError):
                total += 512 * (path / _DATA).stat().st_blocks
    return total


def sweep(scratch: Path, is_useless: Callable[[str | None, float], bool]) -> None:
    """`is_useless` gets the blob that a leftover is a part of, if it says, and its age."""
    for path in _privates(scratch):
        blob = path.name.removesuffix(PRIVATE_SUFFIX)[1:].partition(".")[2] or None
        with contextlib.suppress(OSError):
            age = time.time() - path.stat().st_mtime
            if age > _ABANDONED_SECONDS or is_useless(blob, age):
                remove(path)
