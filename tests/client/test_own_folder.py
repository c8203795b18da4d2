"""From `init` to a checked endpoint. tests/image/ takes the same way with a real image."""

import json
import re
import subprocess
import sys
import zipfile

import pytest

from testbed.collector import Collector
from testbed.harness import Endpoint, error_of, worker_environment
from testbed.made_up_models import REPO
from testbed.own_project import add_own_code
from vllm_worker.image.steps import files_with_keys
from vllm_worker.serving.status_routes import status_input

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def folder(run, tmp_path):
    assert run("init", tmp_path / "chat", "--model", REPO).returncode == 0
    return tmp_path / "chat"


def test_a_new_folder_passes_its_own_test_and_init_keeps_what_is_there(run, folder):
    command = [sys.executable, "-m", "unittest"]
    done = subprocess.run(command, cwd=folder, env=worker_environment(), capture_output=True)
    assert (done.returncode, b"Ran 2 tests" in done.stderr) == (0, True), done.stderr
    [wheel] = folder.glob(".vllm-worker/*.whl")
    assert "vllm_worker/image/requirements-image.txt" in zipfile.ZipFile(wheel).namelist()
    assert files_with_keys(folder) == []

    (folder / "handler.py").write_text("mine")
    before = wheel.read_bytes()
    assert "kept" in run("init", folder).stdout
    assert ((folder / "handler.py").read_text(), wheel.read_bytes()) == ("mine", before)


def test_files_with_keys_are_found_by_what_they_hold(tmp_path):
    key = "-----BEGIN PRIVATE KEY-----\n" + "A" * 64
    (tmp_path / "account.json").write_text(json.dumps({"private_key": key}))
    (tmp_path / "deploy_key").write_text(key)
    (tmp_path / "settings.py").write_text(f"TOKEN = 'hf_{'a' * 34}'")
    (tmp_path / "notes.md").write_text("A key starts with -----BEGIN PRIVATE KEY-----.")
    assert files_with_keys(tmp_path) == ["account.json", "deploy_key", "settings.py"]


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        (None, "is not a file"),
        ("import neighbour", "No module named 'neighbour'"),
        ("def handle(job): ...", "defines no function named handler"),
    ],
)
def test_doctor_names_a_handler_that_cannot_run(run, tmp_path, sparse_model, code, complaint):
    if code:
        (tmp_path / "handler.py").write_text(code)
    done = run("doctor", sparse_model, HANDLER_FILE=str(tmp_path / "handler.py"))
    assert (done.returncode, complaint in done.stdout) == (1, True), done.said


@pytest.mark.parametrize(
    "job_input",
    [
        {"route": "/v1/completions"},
        {"route": "/v1/models", "prompt": "Hi"},
        {"route": "/v1/models", "openai_route": "/v1/completions"},
        {"route": "/v1/models", "openai_input": {"messages": []}},
        {"route": "/v1/models/../completions"},
        {"route": ["/v1/models"]},
        {"batch": [{"route": "/v1/models"}]},
    ],
)
def test_nothing_but_a_bare_status_job_gets_past_a_handler(job_input):
    assert status_input(job_input) is None


@pytest.mark.engine
def test_a_folder_of_ones_own_is_deployed_checked_traced_and_rolled_back(run, api, folder):
    add_own_code(folder)
    (folder / "inflection.py").write_text("titleize = str.title")  # only an image installs it
    with Collector() as collector:
        url = collector.variables["OTEL_EXPORTER_OTLP_ENDPOINT"]
        variables = collector.variables | {"OTLP_TRACES_ENDPOINT": f"{url}/v1/traces"}
        with Endpoint(
            command=[sys.executable, str(folder / "handler.py")], **variables
        ) as endpoint:
            api.queue_url = endpoint.url
            check_deployment(run, api, folder)
            assert endpoint.openai_client().models.list().data[0].id
            assert "my own line" in endpoint.log
            check_usage(endpoint, collector)


def check_deployment(run, api, folder):
    file, deploy = folder / "endpoint.yaml", ("deploy", "--file", "endpoint.yaml", "--yes")
    assert run(*deploy, cwd=folder).returncode == 0
    assert "give jobs of its own kind with --jobs" in run("check", "chat").stdout
    done = run("check", "chat", "--jobs", folder / "checks.jsonl")
    assert (done.returncode, "Paris" in done.stdout) == (0, True), done.said

    first = file.read_text()
    for text, image in ((first.replace("chat:1", "chat:2"), "you/chat:2"), (first, "you/chat:1")):
        file.write_text(text)
        run(*deploy, cwd=folder)
        assert [endpoint["image"] for endpoint in api.endpoints] == [image]


def check_usage(endpoint, collector):
    user = 'Ann\n"' + "n" * 999
    job = {"country": "spain", "user": user, "traceparent": f"00-{TRACE}-{CALLER}-00"}
    job_id = endpoint.runsync(job)["id"]
    ours = collector.wait_span(lambda span: span.attributes.get("faas.invocation_id") == job_id)
    assert (ours.trace, ours.parent) == (TRACE, CALLER)
    assert ours.attributes["user.id"] == user[:200]
    assert ours.attributes["gen_ai.usage.output_tokens"] == 4
    assert ours.attributes["gen_ai.response.time_to_first_chunk"] > 0
    assert ours.attributes["vllm_worker.fields.plan"] == "gold"
    assert collector.wait_span(lambda span: span.parent == ours.id).name == "llm_request"
    start = collector.wait_span(lambda span: span.name == "start")
    assert {"import", "engine"} <= {s.name for s in collector.spans if s.parent == start.id}

    [entry] = re.findall(rf'^{{"requestId": "{job_id}".*"job .*', endpoint.log, re.MULTILINE)
    line = json.loads(json.loads(entry)["message"].removeprefix("job "))
    assert (line["user"], line["fields"]) == (user[:200], {"plan": "gold"})
    assert line["model"] == ours.attributes["gen_ai.request.model"]

    failed = endpoint.runsync({"no": "country"})
    span = collector.wait_span(lambda span: failed["id"] in span.attributes.values())
    assert span.attributes["error.type"] == error_of(failed)["code"] == "handler_error"
    assert not re.search("Spain|Madrid", str(collector.spans))
