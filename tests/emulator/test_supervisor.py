"""The worker's process under the local endpoint, and the `serve` command around both."""

import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from testbed.harness import Endpoint, wait_for, worker_environment
from testbed.scripted_worker import COMMAND

SERVE = [sys.executable, "-m", "vllm_worker", "serve"]


def is_gone(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_worker_is_replaced_only_while_jobs_wait() -> None:
    with Endpoint(command=COMMAND, restart=True) as local:
        reply = local.runsync({"exit": 3})
        assert reply["status"] == "FAILED"
        assert [worker.exit_code for worker in local.workers] == [3, 3]
        assert local.runsync({"outputs": [1]})["workerId"] == "local-3"
    assert local.worker.exit_code == 0


def test_what_a_worker_leaves_behind_is_killed_and_named() -> None:
    code = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid)"
    with Endpoint(command=[sys.executable, "-c", code]) as local:
        local.wait_exit()
        assert local.worker.orphans == ["sleep"]
        assert is_gone(int(local.log))


def test_the_official_clients_work_unmodified() -> None:
    with Endpoint(command=COMMAND) as local:
        client = local.wait_ready().runpod_client()
        assert client.run_sync({"outputs": ["a", "b"]}) == ["a", "b"]
        assert list(client.run({"outputs": ["a", "b"]}).stream()) == ["a", "b"]
        assert client.run({"outputs": [1], "pause": 60}).cancel()["status"] == "CANCELLED"
        assert client.health()["jobs"]["completed"] == 2

        events = [f"data: {json.dumps({'choices': [{'text': text}]})}\n\n" for text in "ab"]
        chunks = local.openai_client().completions.create(
            model="m", prompt="", stream=True, extra_body={"outputs": [*events, "data: [DONE]\n\n"]}
        )
        assert [chunk.choices[0].text for chunk in chunks] == ["a", "b"]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_serve_answers_jobs_and_leaves_no_process(tmp_path: Path, signum: int) -> None:
    # With a missing model folder the real worker answers jobs without starting an engine.
    log = tmp_path / "log"
    environment = worker_environment(MODEL_NAME=str(tmp_path / "absent"))
    with log.open("w") as stderr:
        process = subprocess.Popen([*SERVE, "--port", "0"], env=environment, stderr=stderr)
    try:
        url = wait_for(lambda: re.search(r"http://\S+/v2/local", log.read_text()))[0]
        reply = httpx.post(
            f"{url}/runsync", json={"input": {"prompt": "x"}}, timeout=100, trust_env=False
        ).json()
        assert "absent" in reply["error"]
        family = psutil.Process(process.pid).children(recursive=True)
        assert family
    finally:
        process.send_signal(signum)
    assert process.wait(30) == (0 if signum == signal.SIGINT else -signum)
    wait_for(lambda: all(is_gone(member.pid) for member in family))


def test_serve_names_a_taken_port() -> None:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = subprocess.run([*SERVE, "--port", port], capture_output=True, text=True)
    assert result.returncode == 1
    assert f"port_unavailable: Cannot listen on 127.0.0.1:{port}" in result.stderr
