"""Our own layers at a GPU's pace: `python -m benchmarks.layers`.

A worker process, held to one core, runs the real job loop, parser and presenter. In vLLM's place
is a script that gives every stream one token on each turn of the event loop.
"""

import asyncio
import json
import os
import statistics
import sys
import time
from typing import Any

import uvloop

import vllm_worker
from testbed.harness import ROOT, Endpoint, native_text
from testbed.scripted_engine import runner_on, scripted_worker
from vllm_worker import runpod_queue

STREAMS = 256
TOKENS = 1000
_JOBS_A_SIDE = 500


async def pass_through(job: dict[str, Any]) -> Any:
    async for chunk in vllm_worker.stream(job["input"]):
        yield chunk


async def _work(handler: Any) -> None:
    runner = runner_on(scripted_worker(os.environ), handler)
    await runpod_queue.take_jobs(
        runner.run_job,
        concurrency=STREAMS,
        stop=asyncio.Event(),
        new_aggregate=runner.new_aggregate,
    )


def _endpoint(handler: str) -> Endpoint:
    command = [sys.executable, "-m", "benchmarks.layers", "--worker", handler]
    return Endpoint(command=command, PYTHONPATH=f"{ROOT / 'src'}:{ROOT}")


def handler_cost() -> tuple[float, float]:
    """Median ms of a short streamed job, through a pass-through handler and the stock one."""
    job = {"prompt": "Go", "stream": True, "sampling_params": {"max_tokens": 8}}
    with _endpoint("own") as own, _endpoint("stock") as stock:
        sides: dict[Endpoint, list[float]] = {own.wait_ready(): [], stock.wait_ready(): []}
        for _ in range(_JOBS_A_SIDE):
            for endpoint, times in sides.items():
                ended = endpoint.local.queue.jobs[endpoint.runsync(job)["id"]]
                assert native_text(ended.result["output"]) == " word" * 8
                times.append(1000 * (ended.ended_at - ended.queued_at))
    return statistics.median(sides[own]), statistics.median(sides[stock])


def measure() -> float:
    """Tokens a second, from the first job's arrival to the last one's result."""
    job = {"prompt": "Go", "stream": True, "sampling_params": {"max_tokens": TOKENS}}
    with _endpoint("stock") as endpoint:
        endpoint.wait_ready()
        started = time.monotonic()
        ids = [endpoint.run(job) for _ in range(STREAMS)]
        replies = [endpoint.wait(job_id) for job_id in ids]
        seconds = time.monotonic() - started
    assert all(native_text(reply["output"]) == " word" * TOKENS for reply in replies)
    return STREAMS * TOKENS / seconds


if __name__ == "__main__":
    if "--worker" in sys.argv:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        uvloop.run(_work(pass_through if "own" in sys.argv else vllm_worker.handler))
    else:
        print(json.dumps({"tokens_per_second": round(measure()), "handler_ms": handler_cost()}))
