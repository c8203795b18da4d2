"""SIGTERM while the worker is busy, and while it starts."""

import signal
import time

import pytest

from testbed.harness import START_TIMEOUT, Endpoint
from tests.faults import helpers
from tests.faults.helpers import endless, generate

pytestmark = pytest.mark.engine


@pytest.mark.fatal
def test_sigterm_ends_intake_and_finishes_running_jobs(limited_worker: Endpoint) -> None:
    worker = limited_worker
    finite, cancelled = worker.run(generate(200)), worker.run(endless())
    worker.wait_streaming(finite)
    worker.wait_streaming(cancelled)
    assert worker.status(finite)["status"] == "IN_PROGRESS"
    helpers.send(worker, signal.SIGTERM)

    assert worker.wait(finite)["output"][-1]["usage"]["output"] == 200
    later = worker.run(generate(1))
    assert worker.status(cancelled)["status"] == "IN_PROGRESS"
    worker.cancel(cancelled)
    helpers.assert_exits(worker, since=time.monotonic(), failed=False)
    assert worker.local.queue.jobs[later].hand_outs == 0


# The first line comes before vLLM's import, the second from the engine's own process.
@pytest.mark.parametrize("log_text", ["MODEL_NAME", "(EngineCore"])
def test_sigterm_during_start_up_exits_having_taken_no_job(log_text: str) -> None:
    with Endpoint() as worker:
        job_id = worker.run(generate(1))
        worker.wait_log(log_text, START_TIMEOUT)
        helpers.assert_exits(worker, since=helpers.send(worker, signal.SIGTERM), failed=False)
        assert "ready in" not in worker.log
        assert worker.local.queue.jobs[job_id].hand_outs == 0
