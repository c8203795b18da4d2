"""What hashing the cached weights adds to a start: a volume with no markers against one with."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import servers
from testbed.harness import MODEL

ROW = "s to first result, cached weights hashed first (baseline: a marker vouches for them)"
_HASHED = re.compile(r"hashed \d+ file")


def measure(rounds: int) -> Iterator[tuple[str, str, float]]:
    """Yields row, side and value."""
    with tempfile.TemporaryDirectory() as folder:
        volume = Path(folder)
        with servers.ours(MODEL, volume) as server:
            assert server.endpoint
            server.endpoint.wait_log("start-up cache published", timeout=300)
        for _ in range(rounds):
            [markers] = volume.glob("huggingface-cache/hub/*/.vllm-worker/verified-v1")
            shutil.rmtree(markers)
            for side in ("ours", "baseline"):  # the first leaves the markers for the second
                with servers.ours(MODEL, volume) as server:
                    assert server.endpoint
                    assert bool(_HASHED.search(server.endpoint.log)) == (side == "ours")
                    yield ROW, side, server.seconds_to_first_result
