"""A file system that behaves as RunPod says its object-backed global volumes do.

A rename is a slow copy and a delete. There are no links. Each mount keeps a listing, and a file's
content and times, for a while. Requests are counted, since each is billed.
"""

import contextlib
import ctypes
import errno
import multiprocessing
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from testbed.harness import ROOT, wait_for

_FORK = multiprocessing.get_context("fork")
_STAT_FIELDS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid", "st_mtime")


def fuse_library() -> Path:
    return ROOT / ".venv-tools/lib/libfuse3.so"


def _serve(store: Path, folder: Path, requests, stale_seconds: float, has_times: bool) -> None:
    os.environ["FUSE_LIBRARY_PATH"] = str(fuse_library())
    import mfusepy

    listings: dict[str, tuple[float, list[str]]] = {}
    first_seen: dict[str, tuple[float, bytes]] = {}
    written: set[str] = set()

    def at(path: str) -> str:
        return f"{store}{path}"

    def changed(path: str) -> None:
        written.add(path)
        listings.pop(os.path.dirname(path), None)

    class Objects(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            requests.value += 1
            stat = os.lstat(at(path))
            found = {field: getattr(stat, field) for field in _STAT_FIELDS}
            if not os.path.isdir(at(path)) and path.endswith(".lease") and path not in written:
                found["st_size"] = len(self._stale(path))
            if not has_times and not path.endswith((".lease", ".incomplete")):
                return found | {"st_mtime": 10**18}
            # Another mount's writes do not show in the times.
            age = 0 if path in written else 3600
            return found | {"st_mtime": int((stat.st_mtime - age * (".incomplete" in path)) * 1e9)}

        def _stale(self, path):
            if time.time() - first_seen.get(path, (0, b""))[0] > stale_seconds:
                first_seen[path] = (time.time(), Path(at(path)).read_bytes())
            return first_seen[path][1]

        def readdir(self, path, fh):
            if time.time() - listings.get(path, (0, []))[0] > stale_seconds:
                listings[path] = (time.time(), os.listdir(at(path)))
            return [".", "..", *listings[path][1]]

        def read(self, path, size, offset, fh):
            if path.endswith(".lease") and path not in written:
                return self._stale(path)[offset : offset + size]
            with open(at(path), "rb") as file:
                return os.pread(file.fileno(), size, offset)

        def create(self, path, mode, flags):
            changed(path)
            Path(at(path)).touch()
            return 0

        def write(self, path, data, offset, fh):
            with open(at(path), "r+b") as file:
                return os.pwrite(file.fileno(), data, offset)

        def truncate(self, path, length, fh=None):
            os.truncate(at(path), length)

        def mkdir(self, path, mode):
            changed(path)
            os.mkdir(at(path))

        def unlink(self, path):
            changed(path)
            os.unlink(at(path))

        def rmdir(self, path):
            changed(path)
            os.rmdir(at(path))

        def rename(self, old, new):
            if os.path.isdir(at(old)):
                raise OSError(errno.EXDEV, "objects have no folders to rename")
            changed(old), changed(new)
            with open(at(old), "rb") as source, open(at(new), "wb", buffering=0) as target:
                time.sleep(0.02)
                shutil.copyfileobj(source, target)
            os.unlink(at(old))

        def symlink(self, target, source):
            raise OSError(errno.EOPNOTSUPP, "objects have no links")

        def utimens(self, path, times=None):
            return 0

    options = {"attr_timeout": 0, "entry_timeout": 0, "nothreads": True}
    mfusepy.FUSE(Objects(), str(folder), foreground=True, **options)


@contextlib.contextmanager
def mounted(
    store: Path, folder: Path, stale_seconds: float = 60, *, has_times: bool = True
) -> Iterator:
    """One host's view of `store`. Yields its counter of requests. Needs root.

    Without `has_times`, no write ever shows in a file's times.
    """
    folder.mkdir()
    requests = _FORK.Value("i", 0)
    server = _FORK.Process(target=_serve, args=(store, folder, requests, stale_seconds, has_times))
    server.start()
    try:
        wait_for(lambda: os.path.ismount(folder), what="the FUSE mount")
        yield requests
    finally:
        ctypes.CDLL(None).umount2(bytes(folder), 2)  # MNT_DETACH
        server.kill()
        server.join()
