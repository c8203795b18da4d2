"""What the log may hold; then the engine dies with no job to show it."""

import time

import pytest

from testbed.harness import Endpoint, error_of, native_text
from tests.faults import helpers
from tests.faults.helpers import PROMPT, generate
from tests.support import MADE_UP_TOKEN


@pytest.fixture
def worker(small_worker: Endpoint) -> Endpoint:
    return small_worker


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
    for private in ("lighthouse", native_text(good["output"]), MADE_UP_TOKEN):
        assert private not in worker.log
    assert MADE_UP_TOKEN not in str(worker.worker_status())


@pytest.mark.fatal
def test_engine_death_ends_an_idle_worker(worker: Endpoint) -> None:
    helpers.engine_process(worker).kill()
    helpers.assert_exits(worker, since=time.monotonic(), failed=True)
    assert "engine_died" in worker.log
    assert MADE_UP_TOKEN not in worker.log
