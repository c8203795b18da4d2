"""Cancels, timeouts and outages, which a worker outlives; then its engine dies mid-job."""

import time

import openai
import pytest

import vllm_worker
from testbed.harness import MODEL, Endpoint, error_of, native_text, wait_for
from tests.faults import helpers
from tests.faults.helpers import endless, generate
from vllm_worker.emulator.worker_api import ChunkFault


@pytest.fixture(scope="session")
def worker(endpoint: Endpoint) -> Endpoint:
    """The trained model is slow enough for a fault to come in the middle of a short reply."""
    return endpoint


@pytest.fixture(scope="session")
def expected(worker: Endpoint) -> str:
    return native_text(worker.runsync(generate(24, stream=False))["output"])


def test_status_describes_the_worker(worker: Endpoint) -> None:
    status = worker.worker_status()
    assert (status["version"], status["model"]) == (vllm_worker.__version__, MODEL)
    assert status["pid"] == worker.worker.pid
    assert status["files"]
    assert status["startup"]["phases"]["engine"] > 0
    assert status["load"] == {"running": 0, "waiting": 0, "max_concurrency": 30}


def test_metrics_count_the_tokens_generated(worker: Endpoint) -> None:
    def generated() -> float:
        lines = "".join(worker.runsync({"route": "/metrics"})["output"]).splitlines()
        (line,) = (line for line in lines if line.startswith("vllm:generation_tokens_total"))
        return float(line.split()[-1])

    before = generated()
    worker.runsync(generate(3))
    assert generated() == before + 3


def test_cancel_during_a_post_aborts_the_request(worker: Endpoint) -> None:
    worker.set_latency(600)
    job_id = worker.run(endless())
    wait_for(lambda: worker.local.worker_api.posts_in_flight)
    worker.set_latency(0)
    worker.cancel(job_id)
    helpers.wait_for_idle_engine(worker)
    assert helpers.log_line(worker, job_id)["outcome"] == "cancelled"


def test_cancel_between_posts_aborts_that_request_alone(worker: Endpoint, expected: str) -> None:
    # A whole reply makes no POST until it is complete.
    cancelled = [worker.run(endless(stream=False)), worker.run(endless())]
    worker.wait_streaming(cancelled[1])
    neighbour = worker.run(generate(24))
    worker.wait_streaming(neighbour)
    for job_id in cancelled:
        worker.cancel(job_id)
    assert native_text(list(worker.stream(neighbour))) == expected
    helpers.wait_for_idle_engine(worker)
    assert [helpers.log_line(worker, job_id)["outcome"] for job_id in cancelled] == [
        "cancelled"
    ] * 2


def test_execution_timeout_aborts_the_request(worker: Endpoint) -> None:
    job_id = worker.run(endless(), executionTimeout=1000)
    assert worker.wait(job_id)["status"] == "TIMED_OUT"
    helpers.wait_for_idle_engine(worker)


def test_an_openai_client_that_hangs_up_aborts_the_request(worker: Endpoint) -> None:
    with helpers.endless_openai_stream(worker) as stream:
        next(stream)
    helpers.wait_for_idle_engine(worker)


@pytest.mark.parametrize(("seconds", "disconnect"), [(6, False), (2, True)])
def test_an_outage_loses_no_chunk_and_no_result(
    worker: Endpoint, expected: str, seconds: float, disconnect: bool
) -> None:
    # Six seconds outlast the SDK's own three attempts. The soak has an outage of a minute.
    whole, streamed = worker.run(generate(24, stream=False)), worker.run(generate(24))
    worker.wait_streaming(streamed)
    worker.outage(seconds, disconnect=disconnect)
    queued_meanwhile = worker.run(generate(24))
    assert native_text(list(worker.stream(streamed))) == expected
    for job_id in (whole, streamed, queued_meanwhile):
        assert native_text(worker.wait(job_id)["output"]) == expected
    assert f"job {streamed}: delivery failed" in worker.log


def test_a_chunk_that_is_refused_once_costs_no_text(worker: Endpoint, expected: str) -> None:
    worker.local.worker_api.chunk_faults.extend([None, ChunkFault(False, 400)])
    assert native_text(list(worker.stream(worker.run(generate(24))))) == expected


@pytest.mark.parametrize(
    ("faults", "code"),
    [([ChunkFault(False, 400)] * 3, "result_refused"), ([ChunkFault(True)], "delivery_failed")],
)
def test_a_stream_that_cannot_go_on_tells_its_reader_in_its_own_form(
    worker: Endpoint, expected: str, faults: list[ChunkFault], code: str
) -> None:
    planned = worker.local.worker_api.chunk_faults
    planned.extend([None, *faults])
    job_id = worker.run(generate(24))
    *text, last = worker.stream(job_id)
    assert expected.startswith(native_text(text))
    assert (last["failure"]["code"], last["choices"][0]["finish_reason"]) == (code, "error")
    assert native_text(worker.wait(job_id)["output"]) == expected

    planned.extend([None, *faults])
    with pytest.raises(openai.APIError) as raised, helpers.endless_openai_stream(worker) as events:
        list(events)
    assert raised.value.code == code
    helpers.wait_for_idle_engine(worker)


def test_a_whole_reply_needs_no_chunk(worker: Endpoint, expected: str) -> None:
    worker.local.worker_api.chunk_faults.extend([ChunkFault(False, 400)] * 6)
    assert native_text(worker.runsync(generate(24, stream=False))["output"]) == expected
    assert not worker.local.worker_api.chunk_faults


@pytest.mark.fatal
def test_engine_death_fails_jobs_in_flight_and_ends_the_worker(worker: Endpoint) -> None:
    engine = helpers.engine_process(worker)
    whole, streamed = worker.run(endless(stream=False)), worker.run(endless())
    events = helpers.endless_openai_stream(worker)
    next(events)
    worker.wait_streaming(streamed)

    engine.kill()
    killed_at = time.monotonic()

    with pytest.raises(openai.APIError) as raised:
        list(events)
    assert raised.value.code == "engine_died"
    later = worker.run(generate(1))
    assert list(worker.stream(streamed))[-1]["failure"]["code"] == "engine_died"
    for job_id in (whole, streamed):
        error = error_of(worker.wait(job_id))
        assert (error["code"], error["retryable"]) == ("engine_died", True)
    helpers.assert_exits(worker, since=killed_at, failed=True)
    assert worker.local.queue.jobs[later].hand_outs == 0
