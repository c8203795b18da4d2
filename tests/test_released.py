"""What was written for the last release still runs, and what any release stored still opens."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_worker
from testbed.harness import ROOT, Endpoint, error_of, native_text, worker_environment
from testbed.made_up_models import REPO, SHARDS, read, tiny_model, write
from testbed.released import FIRST, LAST, released
from testbed.scripted_worker import kill_worker
from testbed.sources import Hub, zero_some
from tests.faults.helpers import assert_engine_holds_no_poll
from tests.features.support import printed_by
from tests.support import COMMAND, GREEDY, Process
from vllm_worker.codes import Code
from vllm_worker.emulator.worker_api import ChunkFault
from vllm_worker.vllm_facts.facts import load_facts
from vllm_worker.vllm_facts.flag_names import FlagName

NOW = None
INTERFACE = """
import contextlib, io, json, re
import vllm_worker
from vllm_worker import cli
from vllm_worker.settings import legacy, model, names

own = [name for variable in model.OWN_VARIABLES.values() for name in variable.names.split()]
found = {"variables": [*own, *names.ALIASES, *legacy.TRANSLATED, *legacy.IGNORED]}
found["names"] = [name for name in vllm_worker.__all__ if getattr(vllm_worker, name)]
for command in cli._COMMANDS:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    found[command] = re.findall(r"--[a-z][\\w-]+", text.getvalue())
print(json.dumps(found))
"""
ALL_HANDLERS = """
import runpod, vllm_worker
import documented, guardrail, handler as stock, retrieval

assert stock.handler is vllm_worker.handler
retrieval.load_index()

async def handler(job):
    match job["input"].pop("program", None):
        case "documented":
            yield await documented.handler(job)
        case "guardrail":
            yield await guardrail.handler(job)
        case "retrieval":
            async for output in retrieval.handler(job):
                yield output
        case program:
            if program == "wrapped":
                yield "mine"
            async for output in stock.handler(job):
                yield output

runpod.serverless.start({"handler": handler, "return_aggregate_stream": True})
"""


def output_of(*command, at, **variables):
    variables["PYTHONPATH"] = str(released("src", at) if at else ROOT / "src")
    return subprocess.check_output(command, env=worker_environment(**variables), text=True)


def blocks_of(page, language):
    text = released(f"docs/{page}", LAST).read_text("utf-8")
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def test_this_release_has_a_version_of_its_own_and_the_changelog_has_it():
    assert vllm_worker.__version__ not in released("src/vllm_worker/__init__.py", LAST).read_text()
    assert f"\n## {vllm_worker.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_every_code_is_still_there():
    page = released("docs/troubleshooting.md", LAST).read_text()
    assert {"handler_failed"} < set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) <= set(Code)


def test_every_variable_name_command_and_flag_is_still_there():
    then, now = (json.loads(output_of(sys.executable, "-c", INTERFACE, at=c)) for c in (LAST, NOW))
    assert "MODEL_NAME" in then["variables"]
    for command in ("run", "serve", "http", "doctor", "fetch", "plan", "deploy", "check"):
        assert "--help" in then[command]
    for kind, names in then.items():
        assert set(names) <= set(now[kind]), kind


def test_every_flag_that_the_code_names_is_one_of_vllms():
    assert set(FlagName) <= load_facts().flags.keys()


def test_the_documented_program_gets_through_start(tmp_path):
    [program] = blocks_of("handlers.md", "python")
    (tmp_path / "handler.py").write_text(program)
    with Process([sys.executable, tmp_path / "handler.py", "--test_input", "[]"]) as run:
        assert run.wait() == 1
        assert error_of(json.loads(run.stdout))["code"] == "invalid_test_input"


@pytest.mark.engine
def test_its_handlers_run_under_the_sdks_own_start(tmp_path):
    (tmp_path / "documented.py").write_text(blocks_of("handlers.md", "python")[0])
    folders = [ROOT / "src", tmp_path, released(".", LAST), released("examples", LAST)]
    command = [sys.executable, "-P", "-c", ALL_HANDLERS]
    with Endpoint(command=command, PYTHONPATH=":".join(map(str, folders))) as endpoint:
        reply = endpoint.wait_ready().runsync({**GREEDY, "stream": True}, timeout=300)
        assert native_text(reply["output"]).startswith(" Paris")
        endpoint.local.worker_api.chunk_faults.append(ChunkFault(is_taken=True, status=504))
        _, last = endpoint.stream(endpoint.run({**GREEDY, "stream": True}))
        assert (last["failure"]["code"], "choices" in last) == ("delivery_failed", True)
        refusal = error_of(endpoint.runsync({"promt": "Hi"}))
        assert "prompt" in refusal["message"] + refusal["hint"]

        def run(program, **job):
            return endpoint.runsync({"program": program, **job})["output"]

        mine, reply = run("wrapped", prompt="Hi", max_tokens=2)
        assert (mine, reply["usage"]["output"]) == ("mine", 2)
        assert run("documented", question="Say only yes.")[0]["answer"].strip()
        assert native_text(run("guardrail", **GREEDY)).startswith(" Paris")
        source, *chunks = run("retrieval", question="When does the shop open?")
        assert source == {"source": "hours"}
        assert "nine" in "".join(chunk["text"] for chunk in chunks)

        assert_engine_holds_no_poll(endpoint)
        assert "Paris" not in endpoint.log
        kill_worker(endpoint)


def test_the_jobs_that_it_documented_give_the_replies_that_it_showed(endpoint):
    from tests.features.test_doc_examples import shortened

    blocks = [json.loads(block) for block in blocks_of("jobs.md", "json")]
    assert blocks
    for request, shown in zip(blocks[::2], blocks[1::2], strict=True):
        assert shortened(endpoint.runsync(request["input"]), shown) == shown


@pytest.mark.parametrize(("name", "words"), [("batch", "0 ' Paris"), ("tool_calls", ") = 14")])
def test_its_examples_for_a_text_model_run(endpoint, name, words):
    assert words in printed_by(endpoint, released(f"examples/{name}.py", LAST))


@pytest.mark.parametrize("name", ["adapters", "audio", "embeddings", "reranking"])
def test_its_other_examples_are_the_programs_that_the_feature_tests_run(name):
    """Each needs an engine of its own. If you change one, have its test run the old one too."""

    def code_of(file):
        module = ast.parse(file.read_text())
        for node in ast.walk(module):
            if isinstance(node, ast.Module | ast.FunctionDef) and ast.get_docstring(node):
                del node.body[0]
        return ast.dump(module)

    assert code_of(released(f"examples/{name}.py", LAST)) == code_of(ROOT / f"examples/{name}.py")


@pytest.fixture
def places(tmp_path):
    (tmp_path / "volume").mkdir()
    folders = {"BASE_PATH": str(tmp_path / "volume"), "LOCAL_CACHE_DIR": str(tmp_path / "local")}
    return folders | {"MODEL_NAME": REPO, "HF_HOME": None, "HF_HUB_CACHE": None}


@pytest.fixture
def hub(places):
    with Hub() as hub:
        hub.publish(REPO, tiny_model())
        places["HF_ENDPOINT"] = hub.url
        yield hub


def views_in(tmp_path):
    return list((tmp_path / "local/views/v1").glob("*/*/*"))


@pytest.mark.parametrize("commit", [FIRST, LAST])
class TestWhatItStored:
    def test_a_volume_needs_no_network_and_keeps_its_view(self, commit, tmp_path, hub, places):
        then = output_of(*COMMAND, "fetch", at=commit, **places)
        [view] = views_in(tmp_path)
        hub.requests.clear()
        assert output_of(*COMMAND, "fetch", at=NOW, **places) == then
        assert hub.requests == []
        assert views_in(tmp_path) == [view]
        assert read(view) == tiny_model()

    def test_a_folder_keeps_the_view_that_keys_its_compiled_code(self, commit, tmp_path, places):
        folder = write(tmp_path / "model", tiny_model(shard_size=2**21))
        places |= {"MODEL_NAME": str(folder), "BASE_PATH": None}
        output_of(*COMMAND, "fetch", at=commit, **places)
        [view] = views_in(tmp_path)
        output_of(*COMMAND, "fetch", at=NOW, **places)
        assert views_in(tmp_path) == [view]

    @pytest.mark.parametrize("place", ["volume", "folder"])
    def test_changed_bytes_are_found(self, commit, place, tmp_path, hub, places):
        fetch = [*COMMAND, "fetch", *(["--local-dir", tmp_path] if place == "folder" else [])]
        folder = output_of(*fetch, at=commit, **places).strip()
        zero_some(Path(folder, SHARDS[0]))
        if place == "folder":
            with pytest.raises(subprocess.CalledProcessError):
                output_of(*COMMAND, "fetch", folder, at=NOW, **places)
        hub.requests.clear()
        output_of(*fetch, at=NOW, **places)
        assert hub.downloads == {SHARDS[0]: 1}
        assert read(folder).items() >= tiny_model().items()
