"""REQUEST_TIMEOUT and what the log may hold; then the engine dies with no job to show it."""

import os
import time
from collections.abc import Iterator
from unittest import mock

import openai
import pytest

from testbed.harness import Endpoint, error_of, native_text, worker_environment
from tests.faults import helpers
from tests.faults.helpers import PROMPT, endless, generate
from vllm_worker.settings import load_settings
from vllm_worker.startup.models.model_files import resolve_models
from vllm_worker.vllm_facts.facts import load_facts

pytestmark = pytest.mark.engine

TOKEN = "hf_madeUpForThisTest0123456789"


@pytest.fixture(scope="module")
def worker() -> Iterator[Endpoint]:
    # The model is given as a folder, so the made-up token is sent nowhere.
    facts = load_facts()
    with mock.patch.dict(os.environ):  # it exports cache paths, which later workers would inherit
        folder = resolve_models(load_settings(worker_environment(), facts), facts).flags["model"]
    with Endpoint(MODEL_NAME=str(folder), HF_TOKEN=TOKEN, REQUEST_TIMEOUT="4") as running:
        yield running.wait_ready()


def test_request_timeout_fails_the_job_and_tells_stream_readers(worker: Endpoint) -> None:
    whole, streamed = worker.run(endless(stream=False)), worker.run(endless())
    with pytest.raises(openai.APIError) as raised:
        list(helpers.endless_openai_stream(worker))
    assert raised.value.code == "request_timeout"
    *text, last = worker.stream(streamed)
    assert native_text(text)
    assert last["failure"]["code"] == "request_timeout"
    for job_id in (whole, streamed):
        assert error_of(worker.wait(job_id))["code"] == "request_timeout"
    helpers.wait_for_idle_engine(worker)


def test_each_job_logs_one_line_with_no_prompt_reply_or_secret(worker: Endpoint) -> None:
    good = worker.runsync(generate(6))
    refused = worker.runsync({"prompt": PROMPT, "sampling_params": {"top_p": 7}})
    worker.runsync({"openai_input": {"messages": [{"role": "user", "content": [PROMPT, 1]}]}})
    worker.runsync({"route": "/" + PROMPT})

    line = helpers.log_line(worker, good["id"])
    usage = good["output"][-1]["usage"]
    assert (line["route"], line["outcome"]) == ("/v1/completions", "completed")
    assert (line["input_tokens"], line["output_tokens"]) == (usage["input"], 6)
    assert 0 < line["first_token_ms"] <= line["total_ms"]
    assert helpers.log_line(worker, refused["id"])["outcome"] == error_of(refused)["code"]
    for private in ("lighthouse", native_text(good["output"]), TOKEN):
        assert private not in worker.log
    assert TOKEN not in str(worker.worker_status())


def test_engine_death_ends_an_idle_worker(worker: Endpoint) -> None:
    helpers.engine_process(worker).kill()
    helpers.assert_exits(worker, since=time.monotonic(), failed=True)
    assert "engine_died" in worker.log
    assert TOKEN not in worker.log
