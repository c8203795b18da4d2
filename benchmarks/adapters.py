"""200 adapters through one worker, and what one that is loaded on demand adds to a job."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import servers
from testbed.real_models import small_model, write_adapter

COUNT = 200
TIME = "ms a job, an adapter from LORA_SOURCES (baseline: from LORA_MODULES)"
MEMORY = f"MB after {COUNT} adapters (baseline: after 80, when the pool is full)"


def measure(rounds: int) -> Iterator[tuple[str, str, float]]:
    """Yields row, side and value."""
    with tempfile.TemporaryDirectory() as folder:
        shelf = Path(folder, "shelf")
        for number in range(COUNT):
            write_adapter(shelf / str(number), number, rank=64)
        lora = {"LORA_SOURCES": str(shelf), "LORA_MODULES": f"fixed={shelf / '0'}"}
        with servers.ours(small_model(), Path(folder), **lora) as server:
            endpoint = server.endpoint
            assert endpoint

            def milliseconds(model: str) -> float:
                reply = endpoint.runsync({"prompt": "Hi", "max_tokens": 1, "model": model})
                assert reply["status"] == "COMPLETED", reply
                job = endpoint.local.queue.jobs[reply["id"]]
                return 1000 * (job.ended_at - job.queued_at)

            for number in range(COUNT):
                milliseconds(str(number))
                if number + 1 in (80, COUNT):
                    yield MEMORY, "ours" if number + 1 == COUNT else "baseline", server.memory_mb()
            for _ in range(rounds):
                pairs = [(milliseconds("0"), milliseconds("fixed")) for _ in range(100)]
                for side, times in zip(("ours", "baseline"), zip(*pairs, strict=True), strict=True):
                    yield TIME, side, statistics.median(times)
