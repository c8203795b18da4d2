"""How fast weights that exceed the worker's memory limit are loaded from a slow FUSE volume."""

import contextlib
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import arrival, servers
from testbed.slow_volume import cached_bytes, handler_with_memory_limit, slow_volume

RATE = "MB/s of 1.6 GB of weights, under a 1 GiB limit (baseline: {})"
CACHED = "MB of those weights in the page cache at most (baseline: vLLM's loader)"
_BYTES_PER_SECOND, _LATENCY = 120e6, 0.005
_BLOCK_BYTES, _READERS = 16 * 2**20, 16


def _plain_reads(files: list[Path]) -> float:
    def read(block: tuple[Path, int]) -> None:
        with block[0].open("rb") as file:
            os.pread(file.fileno(), _BLOCK_BYTES, block[1])

    blocks = [(file, at) for file in files for at in range(0, file.stat().st_size, _BLOCK_BYTES)]
    started = time.monotonic()
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(read, blocks))
    return time.monotonic() - started


@contextlib.contextmanager
def _watching_page_cache(files: list[Path]) -> Iterator[list[int]]:
    seen, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            seen.append(cached_bytes(files))

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield seen
        finally:
            done.set()
        watching.result()


def _load(model: Path, **variables: str) -> tuple[float, int]:
    """vLLM's own figure for the seconds of loading, and the most bytes in the page cache."""
    command = handler_with_memory_limit(2**30)
    with (
        slow_volume(model, _BYTES_PER_SECOND, _LATENCY) as mount,
        _watching_page_cache(sorted(mount.glob("*.safetensors"))) as cached,
        servers.ours(str(mount), Path("/nonexistent"), command=command, **variables) as server,
    ):
        assert server.endpoint
        took = re.search(r"Loading weights took ([\d.]+) seconds", server.endpoint.log)
        assert took
    return float(took[1]), max(cached)


def measure(rounds: int) -> Iterator[tuple[str, str, float]]:
    """Yields row, side and figure."""
    with tempfile.TemporaryDirectory() as folder:
        model = arrival.write_large_model(Path(folder))
        megabytes = sum(file.stat().st_size for file in model.glob("*.safetensors")) / 1e6
        for _ in range(rounds):
            with slow_volume(model, _BYTES_PER_SECOND, _LATENCY) as mount:
                plain = _plain_reads(sorted(mount.glob("*.safetensors")))
            ours, our_cache = _load(model)
            stock, stock_cache = _load(model, SAFETENSORS_LOAD_STRATEGY="lazy")
            for baseline, seconds in (("parallel plain reads", plain), ("vLLM's loader", stock)):
                yield RATE.format(baseline), "ours", megabytes / ours
                yield RATE.format(baseline), "baseline", megabytes / seconds
            yield CACHED, "ours", our_cache / 1e6
            yield CACHED, "baseline", stock_cache / 1e6
