import os
import signal
import subprocess
import threading

import pytest

from testbed.harness import wait_for, worker_environment
from testbed.made_up_models import REPO, SHARDS, read, tiny_model
from tests.support import COMMAND
from vllm_worker.store.cache import lease


def start_fetch(machine, log):
    with log.open("w") as file:
        environment = worker_environment(**machine.variables)
        return subprocess.Popen([*COMMAND, "fetch"], env=environment, stdout=file, stderr=file)


def hold_shards(hub):
    release = threading.Event()
    hub.intercept = lambda request: request.path.endswith(".safetensors") and not release.wait(60)
    return release


def test_one_worker_downloads_and_the_others_show_that_they_wait(machine, hub):
    hub.publish(REPO, tiny_model())
    release = hold_shards(hub)
    logs = [machine.root / f"{number}.log" for number in range(3)]
    workers = [start_fetch(machine, log) for log in logs]
    try:
        wait_for(lambda: sum("Waiting for another" in log.read_text() for log in logs) >= 2)
    finally:
        release.set()
        statuses = [worker.wait(60) for worker in workers]
    assert statuses == [0, 0, 0]
    assert hub.downloads == dict.fromkeys(tiny_model(), 1)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_downloader_blocks_no_one(machine, hub, monkeypatch, caplog, blow):
    monkeypatch.setattr(lease, "STALE_AFTER", 0.5)
    hub.publish(REPO, tiny_model())
    release = hold_shards(hub)
    first = start_fetch(machine, machine.root / "log")
    try:
        wait_for(lambda: set(SHARDS) <= set(hub.downloads))
        first.send_signal(blow)
        release.set()
        view = machine.resolve().flags["model"]
        assert "taking over" in caplog.text
        assert not list(machine.volume.rglob("*.incomplete"))
        if blow == signal.SIGSTOP:
            os.kill(first.pid, signal.SIGCONT)
            assert first.wait(60) == 0
        assert read(view) == tiny_model()
    finally:
        first.kill()
        first.wait()


def test_racing_and_killed_workers_without_locks_never_yield_a_wrong_file(machine):
    result = machine.run([COMMAND[0], "-c", "from testbed.kill_rounds import run; exit(run(4))"])
    assert result.returncode == 0, result.stdout + result.stderr
