import json
import re
import sys

import pytest

from tests.boot.support import GREEDY, Process
from tests.faults.helpers import assert_engine_holds_no_poll
from tests.harness import HANDLER, ROOT, Endpoint, error_of, native_text
from tests.models import linked_model
from vllm_worker.boot.local_run import generated_text, read_job
from vllm_worker.errors import WorkerError

JOB = {"input": {"prompt": "naïve ☃"}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_job_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = json.dumps(JOB, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "job.json").write_bytes(text.encode(encoding))
    assert read_job(str(tmp_path / "job.json"))["input"] == JOB["input"]


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ('{"input": ', "not valid JSON"),
        ("{'input': 1}", "not valid JSON"),
        ('{"prompt": "Hi"}', '"input" key'),
        ("[]", '"input" key'),
        ("absent.json", "absent.json cannot be read"),
    ],
)
def test_a_bad_test_input_is_named(argument, complaint):
    with pytest.raises(WorkerError, match=complaint):
        read_job(argument)


@pytest.mark.parametrize(
    ("output", "text"),
    [
        ({"choices": [{"tokens": ["a", "b"]}]}, "ab"),
        ({"choices": [{"message": {"content": "ab"}}]}, "ab"),
        ('data: {"choices":[{"delta":{"content":"a"}}]}\n\ndata: [DONE]\n\n', "a"),
        ('data: {"choices":[{"text":"a slice of a huge ev', ""),
        ({"data": [{"embedding": [0.5]}]}, ""),
        ("vllm:num_requests_running 0", ""),
    ],
)
def test_text_is_found_in_every_output_shape(output, text):
    assert generated_text(output) == text


def test_a_broken_model_is_printed_and_exits_1(tmp_path):
    model = linked_model(tmp_path / "model", without=["model.safetensors"])
    with Process([*HANDLER, "--test_input"], MODEL_NAME=model) as run:
        assert run.wait() == 1
        assert error_of(json.loads(run.stdout))["code"] == "model_incomplete"
        assert "Fix: " in run.stderr
        assert "Traceback" not in run.stderr


def test_an_unknown_argument_is_refused():
    with Process([*HANDLER, "--test-inptu"]) as run:
        assert run.wait() == 2
        assert "--test-inptu" in run.stderr


@pytest.mark.engine
def test_a_bare_local_run_generates_text_fits_the_context_and_leaves_no_process():
    unset = dict.fromkeys(["MODEL_NAME", "DTYPE", "MAX_MODEL_LEN"])
    with Process([*HANDLER, "--test_input"], KV_CACHE_MEMORY_BYTES="40000000", **unset) as run:
        assert run.wait() == 0
        assert run.survivors() == []
        result = json.loads(run.stdout)
        text = native_text(result["output"])
        assert result["status"] == "COMPLETED"
        assert "GPU" in text
        assert text in run.stderr
        assert "running on the CPU" in run.stderr
        assert 128 <= int(re.search(r"context length: (\d+) tokens", run.stderr)[1]) < 8192


@pytest.mark.engine
def test_the_handler_runs_under_the_sdks_own_start():
    script = (
        "import runpod; from handler import handler;"
        "runpod.serverless.start({'handler': handler, 'return_aggregate_stream': True})"
    )
    with Endpoint(command=[sys.executable, "-c", script], PYTHONPATH=str(ROOT)) as endpoint:
        reply = endpoint.wait_ready().runsync({**GREEDY, "stream": True}, timeout=300)
        assert native_text(reply["output"]).startswith(" Paris")
        refusal = error_of(endpoint.runsync({"promt": "Hi"}))
        assert "prompt" in refusal["message"] + refusal["hint"]
        assert_engine_holds_no_poll(endpoint)
        endpoint.outage(60)  # the SDK's loop outlives SIGTERM while its poll is open
