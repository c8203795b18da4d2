"""Packs a start-up cache into one archive, and unpacks it, both within one limit."""

import gzip
import tarfile
import zlib
from pathlib import Path
from typing import IO

# For tar's own headers and padding: enough for 100,000 files.
_OVERHEAD_BYTES = 256 * 2**20
_BLOCK_BYTES = 2**20
_UNREADABLE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, LookupError, ValueError)


class DamagedArchive(Exception):
    pass


def pack(folder: Path, files: list[Path], archive: IO[bytes], limit: int) -> None:
    if (size := sum(file.stat().st_size for file in files)) > limit:
        raise OSError(f"{size} bytes is over the limit")
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
        for file in files:
            tar.add(file, str(file.relative_to(folder)))
    archive.seek(0)


def unpack(archive: IO[bytes], folder: Path, limit: int) -> None:
    """Stops before the file that would pass the limit."""
    try:
        with _BoundedGzip(archive, limit + _OVERHEAD_BYTES) as stream:
            with tarfile.open(fileobj=stream, mode="r|") as tar:
                room = limit
                for member in tar:
                    room -= abs(member.size)  # a sparse file's counts its holes
                    if room < 0:
                        raise DamagedArchive(f"it unpacks to more than {limit} bytes")
                    tar.extract(member, folder, filter="data")
            while stream.read(_BLOCK_BYTES):
                pass  # gzip verifies its checksum only at the very end
    except _UNREADABLE as error:
        raise DamagedArchive(str(error)) from error


class _BoundedGzip(gzip.GzipFile):
    """Bounds all the unpacked bytes, since tar headers and trailing data can be huge too."""

    def __init__(self, archive: IO[bytes], limit: int) -> None:
        super().__init__(fileobj=archive, mode="rb")
        self._room = limit

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._room -= len(data)
        if self._room < 0:
            raise DamagedArchive("it holds far more than its files")
        return data
