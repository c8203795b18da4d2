"""Faults under the SDK's own loop, which takes jobs before the engine is started."""

import sys

import pytest

from testbed.harness import HANDLER, ROOT, START_TIMEOUT, Endpoint, error_of
from testbed.scripted_worker import kill_worker
from tests.support import GREEDY

BAD_HOST = """
import runpod, vllm_worker
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.modes import outside_jobs
from vllm_worker.startup import starter

async def fail(*_):
    raise WorkerError("gpu_unavailable", "No GPU.", "", Blame.HOST)

starter.StartAttempt.run, starter.HOST_PAUSES, outside_jobs._GRACE_SECONDS = fail, (0, 0), 1
runpod.serverless.start({"handler": vllm_worker.handler, "concurrency_modifier": lambda _: 3})
"""


def test_one_job_is_told_and_the_worker_exits():
    with Endpoint(command=[sys.executable, "-c", BAD_HOST]) as endpoint:
        jobs = [endpoint.run(GREEDY) for _ in range(5)]
        assert endpoint.wait_exit(START_TIMEOUT) == 1
        [failed] = [reply for reply in map(endpoint.status, jobs) if reply["status"] == "FAILED"]
        assert error_of(failed)["code"] == "gpu_unavailable"
        assert endpoint.log.count("start failed, trying again") == 2


@pytest.mark.parametrize("loop", ["ours", "the SDK's"])
def test_another_version_of_the_sdk_is_named_to_jobs_and_the_worker_stays(tmp_path, loop):
    (tmp_path / "runpod-1.99.0.dist-info").mkdir()
    (tmp_path / "runpod-1.99.0.dist-info/METADATA").write_text("Name: runpod\nVersion: 1.99.0\n")
    script = "import runpod, vllm_worker as w; runpod.serverless.start({'handler': w.handler})"
    command = HANDLER if loop == "ours" else [sys.executable, "-c", script]
    with Endpoint(command=command, PYTHONPATH=f"{tmp_path}:{ROOT / 'src'}") as endpoint:
        error = error_of(endpoint.runsync(GREEDY))
        assert (error["code"], error["retryable"]) == ("package_missing", False)
        assert "1.99.0 is installed" in error["message"]
        assert "pip install runpod==1.12.0" in error["hint"]
        assert error["hint"] in endpoint.log
        assert endpoint.worker.exit_code is None
        kill_worker(endpoint)
