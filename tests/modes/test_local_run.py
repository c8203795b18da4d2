import json
import re

import pytest

from testbed.harness import HANDLER, error_of, native_text
from testbed.real_models import linked_model
from tests.support import COMMAND, Process
from vllm_worker.errors import WorkerError
from vllm_worker.modes.local import generated_text, read_job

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


@pytest.mark.parametrize("command", ["", "run", "serve", "http", "plan", "deploy", "check"])
def test_each_help_is_its_own_and_has_an_example(command):
    with Process([*COMMAND, *command.split(), "--help"]) as run:
        assert run.wait() == 0
        assert run.stdout.startswith(f"usage: vllm-worker {command}")
        assert "example" in run.stdout
