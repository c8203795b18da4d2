"""What a real worker process does when it cannot start."""

import asyncio
import re
import signal
import socket
import subprocess
import sys

import pytest

from testbed.harness import HANDLER, START_TIMEOUT, Endpoint, error_of, native_text
from testbed.real_models import linked_model, small_model
from testbed.sources import Hub
from tests.faults.helpers import assert_engine_holds_no_poll, endless, log_line
from tests.support import COMMAND, GREEDY, Process, has_loaded_torch
from vllm_worker.errors import WorkerError
from vllm_worker.modes import last_job
from vllm_worker.settings import Settings
from vllm_worker.startup.attempt import StartAttempt
from vllm_worker.startup.phases import Phases
from vllm_worker.startup.recovery import Recovery

TOKEN = "hf_ThisMustNeverBePrinted0123456789"


def hurried(change=""):
    """A worker that makes every retry, with no pause."""
    script = f"""if True:
        import vllm_worker
        from vllm_worker.modes import last_job, queue
        from vllm_worker.startup import starter
        from vllm_worker.store.download import retries
        starter.HOST_PAUSES, retries.LISTING_DELAYS, last_job._SECONDS_TO_ASK = (0, 0), (0,), 1
        queue.SECONDS_BETWEEN_REFUSALS = 0
        {change}
        vllm_worker.start()
    """
    return [sys.executable, "-c", script]


def with_fitness_check(expression):
    return hurried(f"import runpod; runpod.serverless.register_fitness_check(lambda: {expression})")


def told_to_one_job(endpoint):
    first, *others = [endpoint.run(GREEDY) for _ in range(3)]
    assert endpoint.wait_exit(START_TIMEOUT) == 1
    assert [endpoint.local.queue.jobs[job].hand_outs for job in others] == [0, 0]
    assert endpoint.worker.orphans == []
    error = error_of(endpoint.status(first))
    assert error["retryable"]
    return error


def test_bad_settings_are_answered_without_loading_torch():
    with Endpoint(MAX_CONCURRENCY="many", HF_TOKEN=TOKEN) as endpoint:
        error = error_of(endpoint.runsync(GREEDY))
        assert (error["code"], error["retryable"]) == ("invalid_settings", False)
        assert "MAX_CONCURRENCY" in error["message"]
        assert not has_loaded_torch(endpoint.worker.pid)
        assert TOKEN not in endpoint.log


def test_an_unset_model_is_an_error_on_the_platform():
    with Endpoint(MODEL_NAME=None) as endpoint:
        assert "MODEL_NAME" in error_of(endpoint.runsync(GREEDY))["message"]


def test_a_faulty_worker_takes_one_job_at_a_time_and_exits_when_idle(tmp_path):
    model = linked_model(tmp_path / "model", without=["model.safetensors"])
    with Endpoint(MODEL_NAME=model, STARTUP_FAULT_IDLE_TIMEOUT="1") as endpoint:
        first, second = endpoint.run(GREEDY), endpoint.run(GREEDY)
        assert error_of(endpoint.wait(first))["code"] == "model_incomplete"
        assert endpoint.status(second)["status"] == "IN_QUEUE"
        assert not has_loaded_torch(endpoint.worker.pid)
        assert error_of(endpoint.wait(second))["code"] == "model_incomplete"
        assert endpoint.wait_exit() == 0


def test_a_start_past_its_deadline_tells_one_job_and_exits(tmp_path):
    with Endpoint(VLLM_STARTUP_TIMEOUT="1", LOCAL_CACHE_DIR=str(tmp_path)) as endpoint:
        assert told_to_one_job(endpoint)["code"] == "startup_timeout"
        assert "startup_timeout" in endpoint.log


def test_a_bucket_on_a_wrong_port_is_told_to_one_job(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        bucket = {
            "MODEL_NAME": "s3://models/tiny",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
        }
        with Endpoint(command=hurried(), LOCAL_CACHE_DIR=str(tmp_path), **bucket) as endpoint:
            assert told_to_one_job(endpoint)["code"] == "bucket_unreachable"
            assert endpoint.log.count("start failed, trying again") == 2


def test_a_crash_of_the_start_is_told_to_one_job_and_with_none_the_worker_exits(tmp_path):
    command = hurried("starter.StartAttempt.run = None")
    with Endpoint(command=command, LOCAL_CACHE_DIR=str(tmp_path / "first")) as endpoint:
        assert told_to_one_job(endpoint)["code"] == "internal_error"
        assert "Traceback" in endpoint.log
    with Endpoint(command=command, LOCAL_CACHE_DIR=str(tmp_path / "second")) as endpoint:
        assert endpoint.wait_exit() == 1


def test_a_host_that_is_started_again_waits_before_it_fails_another_job(tmp_path, monkeypatch):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    async def take_one(run_job, **_):
        with pytest.raises(WorkerError):
            await anext(run_job({"id": "a", "input": {}}))

    monkeypatch.setattr(last_job.asyncio, "sleep", sleep)
    monkeypatch.setattr(last_job.runpod_queue, "take_jobs", take_one)
    for _ in range(2):
        asyncio.run(last_job.tell_one_job(WorkerError("disk_full", "Full."), tmp_path))
    assert pauses[0] == 0 < pauses[1] <= last_job.SECONDS_BETWEEN_JOBS


@pytest.mark.engine
def test_each_repair_is_noticed_until_the_same_process_serves(tmp_path):
    folder = tmp_path / "model"
    model = linked_model(folder, without=["model.safetensors"], hidden_act="act4096")
    with Endpoint(
        command=hurried(), MODEL_NAME=model, STARTUP_FAULT_IDLE_TIMEOUT="600"
    ) as endpoint:
        assert error_of(endpoint.runsync(GREEDY))["code"] == "model_incomplete"

        # Only the engine's own process can find that it has no such function.
        linked_model(folder, hidden_act="act4096")
        error = error_of(endpoint.runsync(GREEDY, timeout=300))
        assert error["code"] == "engine_start_failed"
        assert "4096" in error["message"]
        assert "root cause above" not in error["message"]

        starts = endpoint.log.count("vLLM failed to start")
        assert error_of(endpoint.runsync(GREEDY)) == error
        assert endpoint.log.count("vLLM failed to start") == starts

        linked_model(folder)
        assert native_text(endpoint.runsync(GREEDY, timeout=300)["output"]).startswith(" Paris")
        jobs = [endpoint.run({"prompt": "Hi", "max_tokens": 2}) for _ in range(3)]
        assert {endpoint.wait(job)["status"] for job in jobs} == {"COMPLETED"}
        assert len(endpoint.workers) == 1

        assert_engine_holds_no_poll(endpoint)
        job = endpoint.run(endless())
        endpoint.wait_streaming(job)
        endpoint.cancel(job)
        assert log_line(endpoint, job)["outcome"] == "cancelled"


@pytest.mark.engine
def test_a_context_that_was_set_too_long_is_answered_with_one_that_fits():
    variables = {"MAX_MODEL_LEN": "8192", "KV_CACHE_MEMORY_BYTES": "4000000"}
    with Endpoint(MODEL_NAME=small_model(), **variables) as endpoint:
        error = error_of(endpoint.runsync(GREEDY, timeout=300))
        assert error["code"] == "max_model_len_too_large"
        # One layer of 2 heads of 64 floats, for keys and for values.
        assert 0 < int(re.search(r"MAX_MODEL_LEN=(\d+)", error["hint"])[1]) <= 4_000_000 / 1024


@pytest.mark.engine
def test_a_fault_of_the_host_is_retried_and_then_told_to_one_job(tmp_path):
    command = with_fitness_check("print('the host was checked')")
    variables = {"KV_CACHE_MEMORY_BYTES": str(2**50), "LOCAL_CACHE_DIR": str(tmp_path / "disk")}
    with Endpoint(command=command, MODEL_NAME=small_model(), **variables) as endpoint:
        assert told_to_one_job(endpoint)["code"] == "out_of_memory"
        assert endpoint.log.count("start failed, trying again") == 2
        assert endpoint.log.count("the host was checked") == 1
        assert "out_of_memory" in endpoint.log
        assert "this start uses {'max_num_seqs': 32}" in endpoint.log


@pytest.mark.engine
def test_a_failed_fitness_check_ends_the_worker_before_any_engine_starts(tmp_path):
    command = with_fitness_check("1 / 0")
    with Endpoint(command=command, LOCAL_CACHE_DIR=str(tmp_path / "disk")) as endpoint:
        assert told_to_one_job(endpoint)["code"] == "host_fault"
        assert "Fitness check failed" in endpoint.log
        assert "EngineCore" not in endpoint.log


@pytest.mark.parametrize("how", ["queue", "local", "doctor", "fetch"])
def test_a_password_in_the_hubs_address_is_masked_on_every_exit(how):
    with Hub() as hub:
        hub.intercept = lambda request: request.reply(403, X_Error_Code="GatedRepo")
        address = hub.url.replace("://", "://me:hunter2@")
        variables = {"MODEL_NAME": "acme/gated", "HF_ENDPOINT": address, "BASE_PATH": None}
        if how == "queue":
            with Endpoint(**variables) as endpoint:
                said = endpoint.runsync(GREEDY)["error"] + endpoint.log
        else:
            with Process(HANDLER if how == "local" else [*COMMAND, how], **variables) as run:
                assert run.wait() == 1
                said = run.stdout + run.stderr
    assert "://***@127.0.0.1" in said
    assert "hunter2" not in said


def test_a_cancel_during_the_start_leaves_no_process(monkeypatch):
    children = []

    async def hang(*_):
        children.append(subprocess.Popen(["sleep", "60"]))
        raise asyncio.CancelledError

    monkeypatch.setattr(StartAttempt, "_run", hang)
    attempt = StartAttempt(Settings(model="m"), None, None, Phases(), Recovery(), None, None)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(attempt.run())
    assert children[0].wait(5) == -signal.SIGKILL
