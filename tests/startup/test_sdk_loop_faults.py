"""A bad host under the SDK's own loop, which takes jobs before the engine is started."""

import sys

from testbed.harness import START_TIMEOUT, Endpoint, error_of
from tests.support import GREEDY

BAD_HOST = """
import runpod, vllm_worker
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.startup import starter

async def fail(*_):
    raise WorkerError("gpu_unavailable", "No GPU.", "", Blame.HOST)

starter.Sequence.run, starter.HOST_PAUSES = fail, (0, 0)
runpod.serverless.start({"handler": vllm_worker.handler, "concurrency_modifier": lambda _: 3})
"""


def test_one_job_is_told_and_the_worker_exits():
    with Endpoint(command=[sys.executable, "-c", BAD_HOST]) as endpoint:
        jobs = [endpoint.run(GREEDY) for _ in range(5)]
        assert endpoint.wait_exit(START_TIMEOUT) == 1
        [failed] = [reply for reply in map(endpoint.status, jobs) if reply["status"] == "FAILED"]
        assert error_of(failed)["code"] == "gpu_unavailable"
        assert endpoint.log.count("start failed, trying again") == 2
