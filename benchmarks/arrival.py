"""From a download's last byte to the first result, with and without the early start."""

import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import servers
from testbed.made_up_models import REPO
from testbed.real_models import write_small_model
from testbed.sources import Hub

ROW = "s from last byte to first result, 1.6 GB at 60 MB/s (baseline: no early start)"
BYTES_PER_SECOND = 60e6
_WITHOUT_EARLY_START = """
from unittest.mock import patch
import vllm_worker
with patch("vllm_worker.startup.attempt._can_start_early", return_value=False):
    vllm_worker.start()
"""
_SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 16}
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 4}


class _Link:
    def __init__(self) -> None:
        self.free_at = 0.0
        self._lock = threading.Lock()

    def carry(self, name: str, count: int) -> None:
        with self._lock:
            self.free_at = done = max(self.free_at, time.monotonic()) + count / BYTES_PER_SECOND
        time.sleep(max(0, done - time.monotonic()))


def write_large_model(folder: Path) -> Path:
    return Path(write_small_model(folder, shards=9, stored="float16", **_SHAPE, **_HEADS))


def measure(rounds: int) -> Iterator[tuple[str, str, float]]:
    """Yields row, side and seconds."""
    sides = {"ours": {}, "baseline": {"command": (sys.executable, "-c", _WITHOUT_EARLY_START)}}
    with tempfile.TemporaryDirectory() as folder, Hub() as hub:
        write_large_model(Path(folder))
        hub.publish(REPO, {path.name: path for path in Path(folder).iterdir()})
        hub.before_sending = (link := _Link()).carry
        for _ in range(rounds):
            for side, options in sides.items():
                with (
                    tempfile.TemporaryDirectory() as volume,
                    servers.ours(REPO, Path(volume), HF_ENDPOINT=hub.url, **options),
                ):
                    yield ROW, side, time.monotonic() - link.free_at
