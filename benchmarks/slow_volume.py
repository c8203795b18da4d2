"""What the weight read-ahead gains on a slow volume: `python -m benchmarks.slow_volume`.

Needs FUSE (Debian's fuse3). The volume is a local folder behind a file system that delays reads.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mfusepy

from benchmarks import servers
from testbed.harness import HANDLER, MODEL, wait_for

_WITHOUT_READ_AHEAD = (
    "import vllm_worker.startup.models.preparation as files; files.spare_memory = lambda: 0;"
    "import vllm_worker; vllm_worker.start()"
)
_STAT_FIELDS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid")


class SlowFiles(mfusepy.Operations):
    """Each read waits its turn on one link of fixed speed, and then for a round trip."""

    use_ns = True

    def __init__(self, root: Path, bytes_per_second: float, latency: float) -> None:
        self._root, self._speed, self._latency = str(root), bytes_per_second, latency
        self._link = threading.Lock()
        self._link_free_at = 0.0

    def getattr(self, path: str, fh: int | None = None) -> dict[str, Any]:
        stat = os.lstat(self._root + path)
        return {field: getattr(stat, field) for field in _STAT_FIELDS}

    def readdir(self, path: str, fh: int) -> list[str]:
        return [".", "..", *os.listdir(self._root + path)]

    def readlink(self, path: str) -> str:
        return os.readlink(self._root + path)

    def read(self, path: str, size: int, offset: int, fh: int) -> bytes:
        with open(self._root + path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), size, offset)
        with self._link:
            self._link_free_at = max(self._link_free_at, time.monotonic()) + len(data) / self._speed
            arrival = self._link_free_at + self._latency
        time.sleep(max(0, arrival - time.monotonic()))
        return data


@contextlib.contextmanager
def _mounted(files: SlowFiles) -> Iterator[Path]:
    """A new mount has nothing in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"foreground": True, "ro": True, "kernel_cache": True}
        server = multiprocessing.get_context("fork").Process(
            target=mfusepy.FUSE, args=(files, folder), kwargs=options
        )
        server.start()
        try:
            wait_for(lambda: os.path.ismount(folder), what="the FUSE mount")
            yield Path(folder)
        finally:
            subprocess.run(["fusermount3", "-uz", folder], check=False)
            server.kill()
            server.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mb-per-second", type=float, default=40)
    parser.add_argument("--latency-ms", type=float, default=1)
    args = parser.parse_args()

    commands = {"with": HANDLER, "without": (sys.executable, "-c", _WITHOUT_READ_AHEAD)}
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        with servers.ours(args.model, Path(folder)):
            pass
        files = SlowFiles(Path(folder), args.mb_per_second * 1e6, args.latency_ms / 1000)
        for _ in range(args.rounds):
            for name, command in commands.items():
                with (
                    _mounted(files) as volume,
                    servers.ours(args.model, volume, command=command) as server,
                ):
                    seconds[name].append(server.seconds_to_first_result)
    medians = {name: statistics.median(runs) for name, runs in seconds.items()}
    for name, runs in seconds.items():
        print(f"{name} read-ahead: {medians[name]:.1f} s ({min(runs):.1f} to {max(runs):.1f})")
    print(f"ratio: {medians['with'] / medians['without']:.2f}")


if __name__ == "__main__":
    main()
