"""A pause of the whole worker is no hang; a pause of its engine alone is one."""

import os
import signal
import time
from collections.abc import Iterator

import pytest

from testbed.harness import Endpoint, error_of
from tests.faults import helpers
from tests.faults.helpers import endless, generate

pytestmark = pytest.mark.engine

HANG_SECONDS = 4


@pytest.fixture(scope="module")
def worker() -> Iterator[Endpoint]:
    with Endpoint(ENGINE_HANG_TIMEOUT=str(HANG_SECONDS)) as running:
        yield running.wait_ready()


def test_a_pause_of_every_process_is_no_hang(worker: Endpoint) -> None:
    job_id = worker.run(generate(24))
    worker.wait_streaming(job_id)
    os.killpg(worker.worker.pid, signal.SIGSTOP)
    try:
        time.sleep(HANG_SECONDS + 1)
        assert worker.status(job_id)["status"] == "IN_PROGRESS"
        # A resumed worker finds its connections dead.
        worker.outage(0.1, disconnect=True)
    finally:
        os.killpg(worker.worker.pid, signal.SIGCONT)
    assert worker.wait(job_id)["output"][-1]["usage"]["output"] == 24
    assert worker.runsync(generate(1))["status"] == "COMPLETED"


def test_a_hung_engine_fails_its_jobs_and_ends_the_worker(worker: Endpoint) -> None:
    engine = helpers.engine_process(worker)
    job_id = worker.run(endless())
    worker.wait_streaming(job_id)
    engine.suspend()

    assert list(worker.stream(job_id))[-1]["failure"]["code"] == "engine_hung"
    helpers.assert_exits(worker, since=time.monotonic(), failed=True)
    error = error_of(worker.status(job_id))
    assert (error["code"], error["retryable"]) == ("engine_hung", True)
