"""What one heavy job costs the others, and what sharing the engine costs it."""

import contextlib
import json
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from testbed import heavy_jobs
from testbed.harness import Endpoint
from testbed.real_models import write_small_model
from testbed.released import released

CAP_MB = 5000
VISION = {
    "MODEL_NAME": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "MM_PROCESSOR_KWARGS": json.dumps({"size": {"longest_edge": 512}}),
}
THROUGHPUT = "s for {} alone (baseline: release 0.1.0)"
_ALONE = {
    "1,000 prompts": heavy_jobs.TEXT_KINDS["prompts"][0](1000),
    "n=256": heavy_jobs.TEXT_KINDS["choices"][0](256),
}


class MemoryWatch(threading.Thread):
    """Keeps the peak of the worker's private memory, and kills it at the cap, as a cgroup would."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(daemon=True)
        self._worker = psutil.Process(endpoint.worker.pid)
        self._family = [self._worker, *self._worker.children(recursive=True)]
        self._lock = threading.Lock()
        self.reset()
        self.start()

    def reset(self) -> float:
        with self._lock:  # or a sample under way would bring the earlier peak back
            self.peak = self.now()
            return self.peak

    def now(self) -> float:
        sizes = [process.memory_info() for process in self._family]
        return sum(size.rss - size.shared for size in sizes) / 1e6

    def run(self) -> None:
        with contextlib.suppress(psutil.Error):
            while self.peak < CAP_MB:
                with self._lock:
                    self.peak = max(self.peak, self.now())
                time.sleep(0.02)
            self._worker.kill()


def seconds_of(endpoint: Endpoint, job: object) -> float:
    reply = endpoint.runsync(job, 600)
    assert reply["status"] == "COMPLETED", reply
    record = endpoint.local.queue.jobs[reply["id"]]
    return record.ended_at - record.queued_at


def _rows(endpoint: Endpoint, kinds: dict[str, heavy_jobs.Kind]) -> Iterator[str]:
    alone = min(seconds_of(endpoint, heavy_jobs.SMALL) for _ in range(5))
    watch = MemoryWatch(endpoint)
    for name, (make, usual) in kinds.items():
        for size in (usual, 10 * usual):
            text = heavy_jobs.as_text(make(size))
            before = watch.reset()
            job = endpoint.local.queue.jobs[endpoint.run_raw(text)[0]]
            slowest = seconds_of(endpoint, heavy_jobs.SMALL)
            while not job.is_final:
                time.sleep(0.05)
                slowest = max(slowest, seconds_of(endpoint, heavy_jobs.SMALL))
            outcome = json.loads(job.result["error"])["code"] if "error" in job.result else "served"
            took, delay = job.ended_at - job.queued_at, max(0, slowest - alone)
            more = watch.peak - before
            yield f"| {size:,} {name} | {outcome} | {took:.1f} | {delay:.2f} | {more:.0f} |"


def _text_model(folder: str) -> dict[str, str]:
    model = write_small_model(Path(folder, "model"), max_position_embeddings=131072)
    return {"MODEL_NAME": model, "MAX_MODEL_LEN": "131072", "KV_CACHE_MEMORY_BYTES": "1G"}


def table() -> Iterator[str]:
    yield "| Job | Outcome | Its seconds | A small job's delay, s | Peak MB more |"
    yield "| --- | --- | --- | --- | --- |"
    with tempfile.TemporaryDirectory() as folder, Endpoint(**_text_model(folder)) as endpoint:
        yield from _rows(endpoint.wait_ready(), heavy_jobs.TEXT_KINDS)
    with Endpoint(**VISION, KV_CACHE_MEMORY_BYTES="256M") as endpoint:
        yield from _rows(endpoint.wait_ready(), heavy_jobs.PICTURE_KINDS)


def measure(rounds: int) -> Iterator[tuple[str, str, float]]:
    """Yields row, side and value."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model = _text_model(folder)
        old = {
            "command": [sys.executable, str(released("handler.py"))],
            "PYTHONPATH": str(released("src")),
        }
        sides = {"ours": stack.enter_context(Endpoint(**model)).wait_ready()}
        sides["baseline"] = stack.enter_context(Endpoint(**model, **old)).wait_ready()
        for name, job in _ALONE.items():
            for number in range(2 * rounds + 1):
                for side, endpoint in sides.items():
                    seconds = seconds_of(endpoint, job)
                    if number:  # the first warms up
                        yield THROUGHPUT.format(name), side, seconds
