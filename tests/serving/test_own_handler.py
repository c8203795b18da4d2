"""Users' own files as real workers: the examples, and the ways that a file is found and fails."""

import json
import sys
import textwrap

import httpx
import pytest

from testbed.harness import ROOT, Endpoint, error_of, native_text, wait_for
from testbed.real_models import linked_model, small_model
from tests.faults import helpers
from tests.support import COMMAND, GREEDY, Process, free_port, with_mounts
from vllm_worker.serving import handler_file

BUSY = """
    import asyncio, threading, time
    import runpod
    import vllm_worker

    print("the file was run")
    lock = threading.Lock()
    threading.Thread(target=lambda: (lock.acquire(), time.sleep(3600)), daemon=True).start()
    warmed = []

    async def warm_up():
        warmed.append(await vllm_worker.generate({"prompt": "Hi", "max_tokens": 1}))

    async def handler(job):
        ask = job["input"]
        if "progress" in ask:
            runpod.serverless.progress_update(job, ask["progress"])
            await asyncio.sleep(3600)
        if "return" in ask:
            return ask["return"]
        return {"warmed": len(warmed), "reply": await vllm_worker.generate(ask)}

    vllm_worker.start(handler, on_start=warm_up)
"""


def written(folder, text, name="mine.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return str(folder / name)


def test_the_public_names_load_no_torch():
    script = "import sys; from vllm_worker import *; assert start and 'torch' not in sys.modules"
    with Process([sys.executable, "-c", script]) as run:
        assert run.wait() == 0


def test_the_flag_wins_over_the_variable_and_that_over_the_checkout(tmp_path, monkeypatch):
    find, variables = handler_file.find_handler_file, {"HANDLER_FILE": ' "/b.py"'}
    assert [str(find("/a.py", variables)), str(find(None, variables))] == ["/a.py", "/b.py"]
    assert find(None, {"HANDLER_FILE": ""}) == ROOT / "handler.py"
    monkeypatch.setattr(handler_file, "__file__", str(tmp_path / "lib/vllm_worker/module.py"))
    (tmp_path / "handler.py").touch()
    assert find(None, {}) is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("import json\nimport no_such_module", "ModuleNotFoundError at mine.py:2"),
        ("def handler(job:", "SyntaxError"),
        ("def handle(job): ...", "defines no function named handler"),
        (None, "is not a file"),
    ],
)
def test_a_file_that_cannot_be_used_is_told_to_jobs(tmp_path, text, words):
    file = written(tmp_path, text) if text else str(tmp_path / "absent.py")
    with Endpoint(command=[*COMMAND, "run"], HANDLER_FILE=file) as endpoint:
        error = error_of(endpoint.runsync(GREEDY))
    assert error["code"] == "handler_failed"
    assert words in error["message"]


def test_serve_passes_its_handler_on(tmp_path):
    port, file = free_port(), written(tmp_path, "raise LookupError('from my file')")
    with Process([*COMMAND, "serve", f"--port={port}", "--handler", file]) as serve:
        serve.wait_log("local endpoint")
        url = f"http://127.0.0.1:{port}/v2/local/runsync"
        reply = httpx.post(url, json={"input": GREEDY}, timeout=60, trust_env=False).json()
        assert "LookupError: from my file" in serve.stderr
    assert "LookupError at mine.py:1" in error_of(reply)["message"]
    assert "from my file" not in reply["error"]


def test_http_mode_does_not_serve_past_a_handler():
    assert not handler_file.holds_own_code(ROOT / "handler.py")
    port, file = free_port(), str(ROOT / "examples/guardrail.py")
    with Process([*COMMAND, "http"], PORT=str(port), HANDLER_FILE=file) as server:
        server.wait_log("handler_not_served")
        url = f"http://127.0.0.1:{port}/ping"
        wait_for(lambda: "--skip-handler" in httpx.get(url, trust_env=False).text)


@pytest.mark.engine
def test_on_start_is_tried_until_it_passes_and_the_guardrail_example_then_serves(tmp_path):
    """One worker's life, from a failing `on_start` to the death of its engine."""
    text = """
        import pathlib
        from examples.guardrail import handler
        from vllm_worker.modes import queue

        queue.SECONDS_BETWEEN_REFUSALS = 0

        def on_start():
            pathlib.Path(__file__).with_name("index").read_text()
    """
    command = [*COMMAND, "run", "--handler", written(tmp_path, text)]
    with Endpoint(command=command, PYTHONPATH=f"{ROOT / 'src'}:{ROOT}") as endpoint:
        error = error_of(endpoint.runsync(GREEDY, timeout=300))
        assert error["code"] == "handler_failed"
        assert "on_start raised FileNotFoundError" in error["message"]
        (tmp_path / "index").touch()
        assert native_text([endpoint.runsync(GREEDY)["output"]]).startswith(" Paris")
        assert endpoint.log.count("Initializing a V1 LLM engine") == 1

        assert error_of(endpoint.runsync({"prompt": "4111 1111 1111 1111"}))["code"] == "blocked"
        echo = {"prompt": "ann@example.com, ann@example.com, ann@example.com,", "temperature": 0}
        text = native_text([endpoint.runsync(echo | {"max_tokens": 12})["output"]])
        assert "[e-mail]" in text
        assert "ann@example.com" not in text + endpoint.log
        assert error_of(endpoint.runsync({"promt": "Hi"}))["code"] == "unknown_field"
        assert "spawned" not in endpoint.log

        def status():
            return endpoint.runsync({"route": "/worker/status"})["output"]

        jobs = [endpoint.run(helpers.endless()) for _ in range(2)]
        wait_for(lambda: status()["load"]["running"] == 8)
        endpoint.cancel(jobs[0])
        wait_for(lambda: status()["load"]["running"] == 4)
        helpers.psutil.Process(status()["engine_pids"][0]).kill()
        assert error_of(endpoint.wait(jobs[1]))["code"] == "engine_died"
        later = endpoint.run(GREEDY)
        assert endpoint.wait_exit() == 1
        assert endpoint.local.queue.jobs[later].hand_outs == 0


@pytest.mark.engine
def test_the_retrieval_example_answers_in_a_local_run_with_a_read_only_home(tmp_path):
    home, scratch = tmp_path / "home", tmp_path / "tmp"
    home.mkdir()
    scratch.mkdir()
    places = {"HOME": str(home), "TMPDIR": str(scratch), "XDG_CACHE_HOME": None}
    job = json.dumps({"input": {"question": "When does the shop open?"}})
    command = [sys.executable, "examples/retrieval.py", "--test_input", job]
    model = linked_model(tmp_path / "model")
    with Process([*with_mounts(read_only=home), *command], MODEL_NAME=model, **places) as run:
        assert run.wait() == 0
        source, *chunks = json.loads(run.stdout)["output"]
        assert source == {"source": "hours"}
        assert "nine" in "".join(chunk["text"] for chunk in chunks)
        assert "spawned" not in run.stderr
        assert "Read-only file system" not in run.stdout + run.stderr
        assert run.survivors() == []


@pytest.mark.engine
def test_a_file_with_threads_and_no_main_guard_gets_all_that_the_sdk_offers(tmp_path):
    command = [sys.executable, written(tmp_path, BUSY)]
    with Endpoint(command=command, MODEL_NAME=small_model()) as endpoint:
        output = endpoint.wait_ready().runsync({"prompt": "Hi", "max_tokens": 2})["output"]
        assert (output["warmed"], output["reply"]["usage"]["output"]) == (1, 2)
        assert "the handler's file has started threads" in endpoint.log
        assert endpoint.log.count("the file was run") == 1

        job = endpoint.run({"progress": "half of it"})
        wait_for(lambda: endpoint.status(job).get("output") == "half of it")
        endpoint.cancel(job)
        assert "half of it" not in endpoint.log
        assert endpoint.runsync({"return": {"error": "No."}})["error"] == "No."
        assert endpoint.runsync({"return": {"a": 1, "refresh_worker": True}})["output"] == {"a": 1}
        assert endpoint.wait_exit() == 0
        assert endpoint.worker.orphans == []
