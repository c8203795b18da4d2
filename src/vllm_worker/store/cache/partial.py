"""An unfinished download: a private folder with the file's bytes and a record of the progress.

Another worker's unfinished download is taken over only if its process is known to have ended.
Otherwise its bytes are copied, because on a volume that is backed by an object store a live
download looks exactly like an abandoned one.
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
        """With `resume`, starts from the most advanced earlier download of the file, if there is
        one.
        """
        self.folder = scratch / f".{os.urandom(8).hex()}.{file.blob}{PRIVATE_SUFFIX}"
        self.path = self.folder / _DATA
        self.spans = [range(at, min(at + PIECE, file.size)) for at in range(0, file.size, PIECE)]
        self.done = [0] * len(self.spans)  # the bytes received, from the start of each span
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
        """Saves the progress.

        The write is not atomic. A half-written record only leads to a wrong checksum and a new
        download.
        """
        with contextlib.suppress(OSError):
            descriptor = os.open(self.folder / _RECORD, os.O_WRONLY | os.O_CREAT, 0o666)
            with open(descriptor, "wb") as file:
                file.write(struct.pack(f"<{len(self.done)}I", *self.done))
            os.utime(self.folder)  # `sweep` takes the folder's time for its last activity

    def close(self) -> None:
        if self.descriptor >= 0:
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)

    def leave(self, *, keep: bool) -> None:
        """Closes the file, and either keeps it for a later download to resume or deletes it."""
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
    """Whether the worker that wrote this unfinished download has left it or has ended."""
    names = {path.name for path in list_folder(folder)}
    if _OWNER not in names:
        return _RECORD in names
    return has_ended(read_text(folder / _OWNER) or "")


def bytes_on_disk(scratch: Path, files: list[RemoteFile]) -> int:
    """Returns the space taken by abandoned downloads of these files, which is reused."""
    blobs, total = {file.blob for file in files}, 0
    for path in _privates(scratch):
        if blobs.intersection(path.name.split(".")) and _is_free(path):
            with contextlib.suppress(OSError):
                total += 512 * (path / _DATA).stat().st_blocks
    return total


def sweep(scratch: Path, is_useless: Callable[[str | None, float], bool]) -> None:
    """Removes unfinished downloads that are a day old, or for which `is_useless` returns True.

    `is_useless` is given the name of the blob, if that is known, and the age in seconds.
    """
    for path in _privates(scratch):
        blob = path.name.removesuffix(PRIVATE_SUFFIX)[1:].partition(".")[2] or None
        with contextlib.suppress(OSError):
            age = time.time() - path.stat().st_mtime
            if age > _ABANDONED_SECONDS or is_useless(blob, age):
                remove(path)
