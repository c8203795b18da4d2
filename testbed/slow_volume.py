"""A read-only FUSE view of a folder, behind a link of fixed speed and delay. It needs root."""

import contextlib
import ctypes
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from testbed.harness import wait_for
from testbed.object_volume import fuse_library

_STAT_FIELDS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid")


def _serve(root: str, folder: str, bytes_per_second: float, latency: float) -> None:
    os.environ["FUSE_LIBRARY_PATH"] = str(fuse_library())
    import mfusepy

    class SlowFiles(mfusepy.Operations):
        """Each read waits its turn on the link, and then for a round trip."""

        use_ns = True
        _link, _link_free_at = threading.Lock(), 0.0

        def getattr(self, path, fh=None):
            stat = os.stat(root + path)
            return {field: getattr(stat, field) for field in _STAT_FIELDS}

        def readdir(self, path, fh):
            return [".", "..", *os.listdir(root + path)]

        def read(self, path, size, offset, fh):
            with open(root + path, "rb", buffering=0) as file:
                data = os.pread(file.fileno(), size, offset)
            with self._link:
                start = max(self._link_free_at, time.monotonic())
                self._link_free_at = sent = start + len(data) / bytes_per_second
            time.sleep(max(0, sent + latency - time.monotonic()))
            return data

    mfusepy.FUSE(SlowFiles(), folder, foreground=True, ro=True, kernel_cache=True)


@contextlib.contextmanager
def slow_volume(root: Path, bytes_per_second: float, latency: float) -> Iterator[Path]:
    """A new mount has nothing in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (str(root), folder, bytes_per_second, latency)
        server = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
        server.start()
        try:
            wait_for(lambda: os.path.ismount(folder), what="the FUSE mount")
            yield Path(folder)
        finally:
            ctypes.CDLL(None).umount2(folder.encode(), 2)  # MNT_DETACH
            server.kill()
            server.join()


def cached_bytes(files: list[Path]) -> int:
    """How much of these files is in the page cache."""
    command = ["fincore", "--bytes", "--noheadings", "--output", "RES", *files]
    return sum(map(int, subprocess.check_output(command).split()))


def handler_with_memory_limit(limit: int) -> tuple[str, ...]:
    """A worker that is told of this limit. Nothing enforces it."""
    code = (
        "import vllm_worker, vllm_worker.system.host_memory as host;"
        f"host.memory_limit = lambda: {limit}; vllm_worker.start()"
    )
    return sys.executable, "-c", code
