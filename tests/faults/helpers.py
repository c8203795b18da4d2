"""Jobs and checks shared by the fault tests."""

import json
import os
import time
from typing import Any

import psutil

from testbed.harness import Endpoint, wait_for

PROMPT = "The lighthouse keeper counted the ships:"
EXIT_SECONDS = 10


def generate(tokens: int, *, stream: bool = True) -> dict[str, Any]:
    sampling = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"prompt": PROMPT, "sampling_params": sampling, "stream": stream}


def endless(tokens: int = 1000, *, stream: bool = True) -> dict[str, Any]:
    """Runs far longer than any test waits, so a test passes only if it is aborted."""
    job = generate(tokens, stream=stream)
    job["sampling_params"] |= {"n": 4, "temperature": 1}
    return job


def endless_openai_stream(worker: Endpoint, tokens: int = 1000) -> Any:
    return worker.openai_client().completions.create(
        model=worker.worker_status()["model"],
        prompt=PROMPT,
        max_tokens=tokens,
        stream=True,
        extra_body={"ignore_eos": True},
    )


def engine_process(worker: Endpoint) -> psutil.Process:
    processes = map(psutil.Process, worker.worker_status()["engine_pids"])
    return max(processes, key=lambda process: process.memory_info().rss)


def assert_engine_holds_no_poll(worker: Endpoint) -> None:
    """An engine that was forked beside open polls must not keep them open."""
    peers = {link.raddr for link in engine_process(worker).net_connections("tcp")}
    assert ("127.0.0.1", worker.http.base_url.port) not in peers


def wait_for_requests(worker: Endpoint, count: int) -> None:
    def in_engine() -> int:
        load = worker.worker_status()["load"]
        return load["running"] + load["waiting"]

    wait_for(lambda: in_engine() == count, 15, f"{count} requests in the engine")


def wait_for_idle_engine(worker: Endpoint) -> None:
    """The worker's own count is not proof: the engine's process must stop computing."""
    wait_for_requests(worker, 0)
    engine = engine_process(worker)
    wait_for(lambda: engine.cpu_percent(0.3) < 5, 10, "the engine to stop generating")


def log_line(worker: Endpoint, job_id: str) -> dict[str, Any]:
    start = f'{{"requestId": "{job_id}", "message": "job {{'
    worker.wait_log(start)
    (line,) = (line for line in worker.log.splitlines() if line.startswith(start))
    return json.loads(json.loads(line)["message"].removeprefix("job "))


def send(worker: Endpoint, signum: int) -> float:
    os.kill(worker.worker.pid, signum)
    return time.monotonic()


def assert_exits(worker: Endpoint, *, since: float, failed: bool) -> None:
    """By itself, in time, and with no process left."""
    status = worker.wait_exit()
    assert status > 0 if failed else status == 0
    assert worker.worker.exited_at - since < EXIT_SECONDS
    assert worker.worker.orphans == []
