"""An endpoint that is kept as a file."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.made_up_models import REPO
from vllm_worker.client.endpoint_file import read_endpoint_file
from vllm_worker.errors import WorkerError

LEAST = f"name: chat\nmodel: {REPO}\nimage: you/chat:1\n"
FULL = f"""name: chat
model: {REPO}
image: you/chat:2
registry: key1
command: vllm-worker run --handler other.py
gpu: {{pools: [ada_24, AMPERE_48], count: 1, exclude: NVIDIA A40, cuda_versions: [13.10]}}
workers: {{min: 1, max: 5, idle_timeout: 60}}
scaling: {{queue_delay: 1.5}}
job_timeout: 90
flashboot: off
volume: vol1
data_centers: [EU-RO-1]
disk: 99
env:
  MAX_MODEL_LEN: 1024
  MODE: off
  HF_OVERRIDES: {{rope_theta: 1000, tie_word_embeddings: true}}
secrets: [STRIPE_SK]
"""


@pytest.fixture
def deploy(run, tmp_path):
    def deploy(text, *words, **variables):
        (tmp_path / "endpoint.yaml").write_text(text)
        return run("deploy", "--file", tmp_path / "endpoint.yaml", *words, **variables)

    return deploy


def what_is_set(value):
    if not isinstance(value, dict):
        return value
    return {key: what_is_set(part) for key, part in value.items() if part}


def test_the_endpoint_equals_its_file_so_an_older_file_is_a_rollback(deploy, run, api):
    assert deploy(LEAST, "--dry-run", "--yes").returncode == 3
    report = json.loads(deploy(LEAST, "--yes", "--json", SEED="42").stdout)
    assert (report["id"], report["outcome"]) == ("ep0", "created")
    first = copy.deepcopy(api.endpoints[0])
    assert first["env"].keys() == {"MODEL_NAME", "RUNPOD_INIT_TIMEOUT"}
    assert deploy(LEAST, "--dry-run").returncode == 0

    done = deploy(FULL, "--yes", STRIPE_SK="1")
    [now] = api.endpoints
    assert now["gpu"]["allowedCudaVersions"] == ["13.10"], done.said
    assert (now["timeout"], now["flashboot"], now["disk"]) == (90_000, "OFF", 99)
    assert (now["env"]["MODE"], now["env"]["STRIPE_SK"]) == ("off", "1")
    assert json.loads(now["env"]["HF_OVERRIDES"]) == {
        "rope_theta": 1000,
        "tie_word_embeddings": True,
    }
    assert "env.STRIPE_SK: (unset) -> ***" in done.stdout

    now["env"]["DB_PASSWORD"] = "hunter2"
    exported = run("export", "chat").stdout
    assert ("hunter2" in exported, "DB_PASSWORD" in exported) == (False, True)
    assert deploy(exported, "--dry-run").returncode == 0

    deploy(LEAST, "--yes")
    assert what_is_set(api.endpoints[0]) == what_is_set(first)


def test_endpoints_are_listed_and_deleted(deploy, run, api):
    deploy(LEAST, "--yes")
    assert run("list").stdout.splitlines()[1].split() == ["ep0", "chat", REPO, "you/chat:1", "3"]
    assert (run("delete", "chat").returncode, len(api.endpoints)) == (1, 1)
    assert (run("delete", "ep0", "--yes").returncode, api.endpoints) == (0, [])
    assert json.loads(run("list", "--json").stdout)["endpoints"] == []


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        ("env: {MAX_MODLE_LEN: 9}", "Did you mean MAX_MODEL_LEN?"),
        ("secrets: [ABSENT]", "ABSENT is set neither"),
        ("scaling: {request_count: 4}\nworkers: {idle_timeout: 5}", "takes no idle timeout"),
    ],
)
def test_a_fault_is_named_and_nothing_is_sent(deploy, api, more, complaint):
    done = deploy(LEAST + more, "--dry-run", "--json")
    assert (done.returncode, api.writes) == (1, [])
    assert complaint in json.loads(done.stdout)["error"]["message"]


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        ("wokers: {max: 1}", r"wokers is not a key \(did you mean workers\?\)"),
        ("workers: {mxa: 1}", "workers.mxa is not a key"),
        ("workers: 5", "mapping with the keys min, max"),
        ("workers: {max: many}", "workers.max must be a valid integer"),
        ("MAX_MODEL_LEN: 9", "variables go under env"),
        ("name: other", "line 4: a key is given twice"),
        ("env:\n  KEY: {{ RUNPOD_SECRET_hunter2 }}", "Put a value in quotes"),
        ("env: [KEY=hunter2]", "env must be a valid dictionary"),
        ("env: {KEY=hunter2}", "write NAME: value"),
        ("secrets: [KEY=hunter2]", "must be a variable's name"),
        ("env:\n\tKEY: hunter2", "Use plain spaces"),
        ("env: {A: &a 1, B: *a}", "aliases"),
        ("format: 2", "format must be 1"),
    ],
)
def test_a_mistake_in_the_file_is_named_and_no_value_is_quoted(tmp_path, more, complaint):
    (file := tmp_path / "endpoint.yaml").write_text(LEAST + more)
    with pytest.raises(WorkerError, match=complaint) as raised:
        read_endpoint_file(file)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_it_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (clean := tmp_path / "clean").write_text(FULL)
    (saved := tmp_path / "saved").write_text(FULL, encoding, newline="\r\n")
    assert read_endpoint_file(saved) == read_endpoint_file(clean)


_WORDS = [
    "env",
    "gpu",
    "format",
    "volume",
    "A",
    ": ",
    "\n",
    "  ",
    "- ",
    "[",
    "]",
    "{",
    "}",
    "1",
    "!x ",
]


@given(st.lists(st.sampled_from(_WORDS), max_size=14).map("".join))
@settings(derandomize=True, max_examples=300, deadline=None, database=None)
def test_any_text_is_read_or_refused(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "any.yaml").write_text(LEAST + text)
    try:
        outcome = read_endpoint_file(file).name
    except WorkerError as error:
        outcome = error.code
    assert outcome in ("chat", "invalid_settings") or text.startswith("  ")


def test_text_that_the_terminal_cannot_show_is_escaped(deploy):
    done = deploy(LEAST.replace("name: chat", "name: grün"), "--dry-run", PYTHONIOENCODING="ascii")
    assert (done.returncode, r"gr\xfcn" in done.stdout) == (3, True), done.said
