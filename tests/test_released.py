"""What was written for, or stored by, the released commit still works."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.harness import ROOT, Endpoint, error_of, native_text, worker_environment
from testbed.made_up_models import REPO, SHARDS, read, tiny_model, write
from testbed.real_models import small_model
from testbed.released import released
from testbed.sources import Hub, zero_some
from tests.faults.helpers import assert_engine_holds_no_poll
from tests.support import COMMAND, GREEDY, Process
from vllm_worker.codes import Code
from vllm_worker.emulator.worker_api import ChunkFault
from vllm_worker.vllm_facts.facts import load_facts
from vllm_worker.vllm_facts.flag_names import FlagName

VARIABLES = """
from vllm_worker.settings import legacy, model, names
own = [name for variable in model.OWN_VARIABLES.values() for name in variable.names.split()]
print(*own, *names.ALIASES, *legacy.TRANSLATED, *legacy.IGNORED)
"""


def output_of(*command, then, **variables):
    variables["PYTHONPATH"] = str(released("src") if then else ROOT / "src")
    return subprocess.check_output(command, env=worker_environment(**variables), text=True)


def test_every_code_is_still_there():
    page = released("docs/troubleshooting.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) <= set(Code)


def test_every_variable_is_still_read():
    then, now = (set(output_of(sys.executable, "-c", VARIABLES, then=t).split()) for t in (1, 0))
    assert "MODEL_NAME" in then <= now


@pytest.mark.parametrize("command", ["run", "serve", "http", "doctor", "fetch"])
def test_every_command_keeps_its_flags(command):
    helps = [output_of(*COMMAND, command, "--help", then=then) for then in (True, False)]
    then, now = (set(re.findall(r"--[\w-]+", text)) for text in helps)
    assert "--help" in then <= now


def test_a_volume_that_it_filled_needs_no_network_and_keeps_its_view(tmp_path):
    (tmp_path / "volume").mkdir()
    places = {"BASE_PATH": str(tmp_path / "volume"), "LOCAL_CACHE_DIR": str(tmp_path / "local")}
    places |= {"MODEL_NAME": REPO, "HF_HOME": None, "HF_HUB_CACHE": None}
    with Hub() as hub:
        hub.publish(REPO, tiny_model())
        then = output_of(*COMMAND, "fetch", then=True, HF_ENDPOINT=hub.url, **places)
        [view] = (tmp_path / "local/views/v1").glob("*/*/*")
        hub.requests.clear()
        assert output_of(*COMMAND, "fetch", then=False, HF_ENDPOINT=hub.url, **places) == then
        assert hub.requests == []
    assert list((tmp_path / "local/views/v1").glob("*/*/*")) == [view]
    assert read(view) == tiny_model()


def test_a_folder_keeps_the_view_that_its_compiled_code_is_keyed_by(tmp_path):
    folder = write(tmp_path / "model", tiny_model(shard_size=2**21))
    places = {"MODEL_NAME": str(folder), "LOCAL_CACHE_DIR": str(tmp_path / "local")}
    places["BASE_PATH"] = None
    output_of(*COMMAND, "fetch", then=True, **places)
    [view] = (tmp_path / "local/views/v1").glob("*/*/*")
    output_of(*COMMAND, "fetch", then=False, **places)
    assert list((tmp_path / "local/views/v1").glob("*/*/*")) == [view]


@pytest.mark.parametrize("place", ["volume", "folder"])
def test_changed_bytes_are_found_in_what_it_fetched(tmp_path, place):
    (tmp_path / "volume").mkdir()
    places = {"BASE_PATH": str(tmp_path / "volume"), "LOCAL_CACHE_DIR": str(tmp_path / "local")}
    places |= {"MODEL_NAME": REPO, "HF_HOME": None, "HF_HUB_CACHE": None}
    fetch = [*COMMAND, "fetch", *(["--local-dir", tmp_path] if place == "folder" else [])]
    with Hub() as hub:
        hub.publish(REPO, tiny_model())
        folder = output_of(*fetch, then=True, HF_ENDPOINT=hub.url, **places).strip()
        zero_some(Path(folder, SHARDS[0]))
        if place == "folder":
            with pytest.raises(subprocess.CalledProcessError):
                output_of(*COMMAND, "fetch", folder, then=False, **places)
        hub.requests.clear()
        output_of(*fetch, then=False, HF_ENDPOINT=hub.url, **places)
        assert hub.downloads == {SHARDS[0]: 1}
    assert read(folder).items() >= tiny_model().items()


def test_every_flag_that_the_code_names_is_one_of_vllms():
    assert set(FlagName) <= load_facts().flags.keys()


@pytest.mark.engine
def test_its_handler_file_runs_and_a_handler_defined_in_it_counts(tmp_path):
    wrapper = """stock = handler

async def handler(job):
    yield "mine"
    async for output in stock(job):
        yield output

if __name__"""
    file = tmp_path / "handler.py"
    file.write_text(released("handler.py").read_text().replace("if __name__", wrapper))
    job = json.dumps({"input": {"prompt": "Hi", "max_tokens": 2}})
    with Process([sys.executable, file, "--test_input", job], MODEL_NAME=small_model()) as run:
        assert run.wait() == 0
        mine, reply = json.loads(run.stdout)["output"]
    assert (mine, reply["usage"]["output"]) == ("mine", 2)


@pytest.mark.engine
def test_its_handler_runs_under_the_sdks_own_start():
    script = (
        "import runpod, vllm_worker.boot.stock, handler as file;"
        "assert file.handler is vllm_worker.boot.stock.handler is vllm_worker.handler;"
        "runpod.serverless.start({'handler': file.handler, 'return_aggregate_stream': True})"
    )
    command = [sys.executable, "-P", "-c", script]
    with Endpoint(command=command, PYTHONPATH=str(released("."))) as endpoint:
        reply = endpoint.wait_ready().runsync({**GREEDY, "stream": True}, timeout=300)
        assert native_text(reply["output"]).startswith(" Paris")
        endpoint.local.worker_api.chunk_faults.append(ChunkFault(is_taken=True, status=504))
        _, last = endpoint.stream(endpoint.run({**GREEDY, "stream": True}))
        assert (last["failure"]["code"], "choices" in last) == ("delivery_failed", True)
        refusal = error_of(endpoint.runsync({"promt": "Hi"}))
        assert "prompt" in refusal["message"] + refusal["hint"]
        assert_engine_holds_no_poll(endpoint)
        assert "Paris" not in endpoint.log
        endpoint.outage(60)  # the SDK's loop outlives SIGTERM while its poll is open
