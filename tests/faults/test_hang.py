"""A pause of the whole worker is no hang; a pause of its engine alone is one."""

import os
import signal
import time
from collections.abc import Iterator

import pytest

from testbed.harness import Endpoint, error_of, wait_for
from testbed.heavy_jobs import schema
from testbed.real_models import small_model
from tests.faults import helpers
from tests.faults.helpers import endless, generate

pytestmark = pytest.mark.engine

HANG_SECONDS, TIMEOUT_SECONDS = 4, 9


@pytest.fixture(scope="module")
def worker() -> Iterator[Endpoint]:
    with Endpoint(
        MODEL_NAME=small_model(),
        ENGINE_HANG_TIMEOUT=str(HANG_SECONDS),
        REQUEST_TIMEOUT=str(TIMEOUT_SECONDS),
        MAX_JOB_TOKENS="1000",
        MAX_JOB_LOGPROBS="300",
        MAX_GRAMMAR_SECONDS="0.5",
    ) as running:
        yield running.wait_ready()


def test_a_pause_of_every_process_is_no_hang_and_no_timeout(worker: Endpoint) -> None:
    job_id = worker.run(generate(200))
    worker.wait_streaming(job_id)
    os.killpg(worker.worker.pid, signal.SIGSTOP)
    try:
        time.sleep(TIMEOUT_SECONDS + 1)
        assert worker.status(job_id)["status"] == "IN_PROGRESS"
        # A resumed worker finds its connections dead.
        worker.outage(0.1, disconnect=True)
    finally:
        os.killpg(worker.worker.pid, signal.SIGCONT)
    assert worker.wait(job_id)["output"][-1]["usage"]["output"] == 200
    assert worker.runsync(generate(1))["status"] == "COMPLETED"


@pytest.mark.parametrize(
    ("make", "most", "variable"),
    [
        (lambda n: {"prompt": [1] * n, "n": 2}, 500, "MAX_JOB_TOKENS"),
        (lambda n: {"prompt": [1] * n, "prompt_logprobs": 2}, 100, "MAX_JOB_LOGPROBS"),
        (lambda n: schema(1 if n == 1 else 1500), 1, "MAX_GRAMMAR_SECONDS"),
    ],
)
def test_limits_that_the_owner_lowered_hold_at_their_edge(worker, make, most, variable):
    assert worker.runsync(make(most) | {"max_tokens": 1})["status"] == "COMPLETED"
    assert variable in error_of(worker.runsync(make(most + 1)))["message"]


def test_a_stopped_engine_is_not_healthy(worker: Endpoint) -> None:
    engine = helpers.engine_process(worker)
    engine.suspend()
    wait_for(lambda: engine.status() == "stopped")
    assert error_of(worker.runsync({"route": "/health"}))["code"] == "engine_hung"
    engine.resume()
    assert worker.runsync({"route": "/health"})["status"] == "COMPLETED"


def test_a_hung_engine_fails_its_jobs_and_ends_the_worker(worker: Endpoint) -> None:
    engine = helpers.engine_process(worker)
    job_id = worker.run(endless())
    worker.wait_streaming(job_id)
    engine.suspend()

    assert list(worker.stream(job_id))[-1]["failure"]["code"] == "engine_hung"
    helpers.assert_exits(worker, since=time.monotonic(), failed=True)
    error = error_of(worker.status(job_id))
    assert (error["code"], error["retryable"]) == ("engine_hung", True)
