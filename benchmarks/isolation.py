"""What one heavy job costs the others, and what sharing the engine costs it."""

import contextlib
import json
import math
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks import servers
from testbed import heavy_jobs
from testbed.harness import Endpoint, wait_for
from testbed.real_models import write_small_model

CAP_MB = 5000
VISION = {
    "MODEL_NAME": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "MM_PROCESSOR_KWARGS": json.dumps({"size": {"longest_edge": 512}}),
}
SPEECH = {"MODEL_NAME": "openai/whisper-tiny", "MAX_MODEL_LEN": "448"}
# A CPU takes many minutes over a long batch of media. What it holds at once shows much sooner.
WATCHED_SECONDS = 25
THROUGHPUT = "s for {} alone"
_CONTEXT = 131072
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
            print(f"The worker was killed at {CAP_MB} MB.", file=sys.stderr)
            self._worker.kill()


def seconds_of(endpoint: Endpoint, job: object) -> float:
    job_id = endpoint.run(job)
    record = endpoint.local.queue.jobs[job_id]
    wait_for(lambda: record.is_final or endpoint.worker.exit_code is not None, 600)
    reply = endpoint.status(job_id)
    assert reply["status"] == "COMPLETED", reply
    return record.ended_at - record.queued_at


def _rows(
    endpoint: Endpoint,
    kinds: dict[str, heavy_jobs.Kind],
    small: object = heavy_jobs.SMALL,
    watched_seconds: float = math.inf,
) -> Iterator[str]:
    alone = min(seconds_of(endpoint, small) for _ in range(5))
    watch = MemoryWatch(endpoint)
    for name, (make, usual) in kinds.items():
        for size in (usual, 10 * usual):
            text = heavy_jobs.as_text(make(size))
            before, until = watch.reset(), time.monotonic() + watched_seconds
            [job_id] = endpoint.run_raw(text)
            job = endpoint.local.queue.jobs[job_id]
            slowest = seconds_of(endpoint, small)
            while not job.is_final and time.monotonic() < until:
                time.sleep(0.05)
                slowest = max(slowest, seconds_of(endpoint, small))
            delay, more = max(0, slowest - alone), watch.peak - before
            if job.is_final:
                outcome, took = _outcome(job.result), f"{job.ended_at - job.queued_at:.1f}"
            else:
                outcome, took = "still running", f"over {watched_seconds:g}"
                endpoint.cancel(job_id)
                wait_for(lambda: _is_idle(endpoint), 120)
            yield f"| {size:,} {name} | {outcome} | {took} | {delay:.2f} | {more:.0f} |"


def _outcome(result: dict[str, Any]) -> str:
    if "error" in result:
        return str(json.loads(result["error"])["code"])
    items = result["output"][0].get("results", ())
    codes = Counter(item["error"]["code"] for item in items if "error" in item)
    return ", ".join(["served", *(f"{count} {code}" for code, count in codes.items())])


def _is_idle(endpoint: Endpoint) -> bool:
    load = endpoint.worker_status()["load"]
    return not (load["running"] or load["waiting"])


def _text_model(folder: str) -> dict[str, str]:
    model = write_small_model(Path(folder, "model"), max_position_embeddings=_CONTEXT)
    return {"MODEL_NAME": model, "MAX_MODEL_LEN": str(_CONTEXT), "KV_CACHE_MEMORY_BYTES": "1G"}


def table(*, single_jobs: bool = True, batches: bool = True) -> Iterator[str]:
    yield "| Job | Outcome | Its seconds | A small job's delay, s | Peak MB more |"
    yield "| --- | --- | --- | --- | --- |"
    with tempfile.TemporaryDirectory() as folder, Endpoint(**_text_model(folder)) as endpoint:
        endpoint.wait_ready()
        if single_jobs:
            yield from _rows(endpoint, heavy_jobs.TEXT_KINDS)
        if batches:
            yield from _rows(endpoint, heavy_jobs.TEXT_BATCHES)
    with Endpoint(**VISION, KV_CACHE_MEMORY_BYTES="256M") as endpoint:
        endpoint.wait_ready()
        if single_jobs:
            yield from _rows(endpoint, heavy_jobs.PICTURE_KINDS)
        if batches:
            yield from _rows(endpoint, heavy_jobs.PICTURE_BATCHES, watched_seconds=WATCHED_SECONDS)
    if batches:
        with Endpoint(**SPEECH, KV_CACHE_MEMORY_BYTES="256M") as endpoint:
            small = heavy_jobs.silence(1)
            yield from _rows(
                endpoint.wait_ready(), heavy_jobs.SOUND_BATCHES, small, WATCHED_SECONDS
            )


def measure(rounds: int) -> Iterator[tuple[str, str, float]]:
    """Yields row, side and value. The baseline is vLLM's server, which has no fair queue."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        model = _text_model(name)["MODEL_NAME"]
        flags = servers.SIDE_BY_SIDE_FLAGS | {"max_model_len": str(_CONTEXT)}
        sides = {
            "ours": stack.enter_context(servers.ours(model, folder, flags)),
            "baseline": stack.enter_context(
                servers.baseline(model, folder, folder / "caches", offline=True, flags=flags)
            ),
        }
        for row, body in _ALONE.items():
            for number in range(2 * rounds + 1):
                for side, server in sides.items():
                    started = time.monotonic()
                    server.complete(body)
                    if number:  # the first warms up
                        yield THROUGHPUT.format(row), side, time.monotonic() - started
