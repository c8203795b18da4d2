"""`vllm-worker batch`: its speed on real vLLM, and its memory against a scripted engine."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from testbed.harness import Endpoint, worker_environment
from testbed.scripted_queue import COMMAND as SCRIPTED

SPEED = "tokens/s of 1,000 rows through `batch` (baseline: one job that holds them)"
MEMORY = "MB that `batch` holds for 1,000,000 rows (baseline: for 100,000)"
_TOKENS = 16


def _row(number: int) -> dict[str, object]:
    body = {"prompt": f"Fact {number}:", "max_tokens": _TOKENS, "ignore_eos": True}
    return {"custom_id": str(number), "url": "/v1/completions", "body": body}


def _run_file(endpoint: Endpoint, rows: int) -> tuple[float, float]:
    """The command's seconds, and its highest MB of memory."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in"), Path(folder, "out")
        with source.open("w") as file:
            file.writelines(json.dumps(_row(number)) + "\n" for number in range(rows))
        command = [sys.executable, "-m", "vllm_worker", "batch", endpoint.url, source, target]
        started, most = time.monotonic(), 0
        with psutil.Popen(command, env=worker_environment(), stdout=subprocess.DEVNULL) as client:
            while client.poll() is None:
                most = max(most, client.memory_info().rss)
                time.sleep(0.1)
        assert client.returncode == 0
        return time.monotonic() - started, most / 1e6


def measure(rounds: int) -> Iterator[tuple[str, str, float]]:
    """Yields row, side and figure."""
    rows = 1000
    with Endpoint() as endpoint:
        endpoint.wait_ready().runsync({"batch": [_row(number) for number in range(30)]})
        for _ in range(rounds):
            started = time.monotonic()
            reply = endpoint.runsync({"batch": [_row(number) for number in range(rows)]}, 600)
            assert reply["output"][0]["failed"] == 0
            yield SPEED, "baseline", rows * _TOKENS / (time.monotonic() - started)
            yield SPEED, "ours", rows * _TOKENS / _run_file(endpoint, rows)[0]
    for side, rows in (("baseline", 100_000), ("ours", 1_000_000)):
        with Endpoint(command=SCRIPTED) as endpoint:
            yield MEMORY, side, _run_file(endpoint, rows)[1]
