"""Time limits. A pause of the whole worker is no hang; a pause of its engine alone is one."""

import os
import signal
import time
from collections.abc import Iterator

import openai
import pytest

from testbed.harness import Endpoint, error_of, native_text, wait_for
from testbed.heavy_jobs import schema
from testbed.real_models import small_model
from tests.faults import helpers
from tests.faults.helpers import endless, generate

pytestmark = pytest.mark.engine

HANG_SECONDS, TIMEOUT_SECONDS = 4, 9
MANY_TOKENS = 8000  # more than the small model generates in that time


@pytest.fixture(scope="module")
def worker() -> Iterator[Endpoint]:
    with Endpoint(
        MODEL_NAME=small_model(),
        MAX_MODEL_LEN="8192",
        ENGINE_HANG_TIMEOUT=str(HANG_SECONDS),
        REQUEST_TIMEOUT=str(TIMEOUT_SECONDS),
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


def test_request_timeout_fails_the_job_and_tells_stream_readers(worker: Endpoint) -> None:
    whole, streamed = (
        worker.run(endless(MANY_TOKENS, stream=False)),
        worker.run(endless(MANY_TOKENS)),
    )
    with pytest.raises(openai.APIError) as raised:
        list(helpers.endless_openai_stream(worker, MANY_TOKENS))
    assert raised.value.code == "request_timeout"
    *text, last = worker.stream(streamed)
    assert native_text(text)
    assert last["failure"]["code"] == "request_timeout"
    for job_id in (whole, streamed):
        assert error_of(worker.wait(job_id))["code"] == "request_timeout"
    helpers.wait_for_idle_engine(worker)


def test_a_lowered_time_limit_for_grammars_holds(worker: Endpoint) -> None:
    assert worker.runsync(schema(1))["status"] == "COMPLETED"
    assert "MAX_GRAMMAR_SECONDS" in error_of(worker.runsync(schema(1500)))["message"]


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
