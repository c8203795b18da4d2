"""The time the job loop adds to a job, beside the SDK's own loop: `python -m benchmarks.loop`.

Each job yields one output at once, so all its time is the loop's: one take, one chunk and one
result over loopback, the local endpoint's share included.
"""

import itertools
import json
import random
import statistics
import time

from testbed.harness import Endpoint, wait_for
from testbed.scripted_worker import COMMAND
from vllm_worker.emulator.queue import Job, Status

SLOTS = 30
INSTANT = {"outputs": ["x"]}
ENDLESS = {"outputs": ["x"], "pause": 3600}


def measure() -> dict[str, dict[str, dict[str, float]]]:
    """{"ours" | "stock": {"idle" | "full": {"median_ms", "p90_ms", "jobs"}}}"""
    return {"ours": _measure_loop([], 60, 300), "stock": _measure_loop(["--stock"], 20, 8)}


def _measure_loop(arguments: list[str], idle: int, full: int) -> dict[str, dict[str, float]]:
    with Endpoint(command=[*COMMAND, *arguments], MAX_CONCURRENCY=str(SLOTS)) as endpoint:
        endpoint.wait_ready().runsync(INSTANT)
        figures = {"idle": _summary(_idle(endpoint, idle)), "full": _summary(_full(endpoint, full))}
        # The stock loop outlives SIGTERM for as long as its poll stays open.
        endpoint.outage(60)
    return figures


def _idle(endpoint: Endpoint, count: int) -> list[float]:
    """From the job's arrival at an idle worker's endpoint to its result's."""
    seeded = random.Random(0)
    seconds = []
    for _ in range(count):
        # Arrive at any point of the stock loop's 0.1 s tick.
        time.sleep(seeded.uniform(0.02, 0.12))
        job = endpoint.local.queue.jobs[endpoint.runsync(INSTANT)["id"]]
        seconds.append(_end_of(job) - job.queued_at)
    return seconds


def _full(endpoint: Endpoint, count: int) -> list[float]:
    """From one result to the next, as a backlog passes through the only slot that turns over."""
    queue = endpoint.local.queue
    blockers = [endpoint.run(ENDLESS) for _ in range(SLOTS)]
    wait_for(lambda: len(queue.running) == SLOTS)
    backlog = [queue.jobs[endpoint.run(INSTANT)] for _ in range(count + 1)]
    # The stock loop drops a cancel that lands before its next tick has started the job.
    time.sleep(0.3)
    endpoint.cancel(blockers.pop())
    wait_for(lambda: backlog[-1].is_final, timeout=120)
    for job_id in blockers:
        endpoint.cancel(job_id)
    wait_for(lambda: not queue.stop_signals)
    return [later - earlier for earlier, later in itertools.pairwise(map(_end_of, backlog))]


def _end_of(job: Job) -> float:
    assert job.status is Status.COMPLETED and job.ended_at is not None, job.describe()
    return job.ended_at


def _summary(seconds: list[float]) -> dict[str, float]:
    return {
        "median_ms": round(statistics.median(seconds) * 1000, 2),
        "p90_ms": round(statistics.quantiles(seconds, n=10, method="inclusive")[-1] * 1000, 2),
        "jobs": len(seconds),
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
