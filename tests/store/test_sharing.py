import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.harness import wait_for, worker_environment
from testbed.made_up_models import REPO, SHARDS, read, tiny_model
from testbed.object_volume import fuse_library, mounted
from tests.support import COMMAND, needs_tool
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


def test_on_a_volume_of_objects_a_waiter_spoils_nothing_and_asks_little(machine, hub, monkeypatch):
    can_mount = os.geteuid() == 0 and os.path.exists("/dev/fuse") and fuse_library().exists()
    needs_tool(can_mount, "root, /dev/fuse and libfuse3")
    hub.publish(REPO, files := tiny_model(shard_size=3 * 2**20))
    release, ours, theirs = threading.Event(), machine.root / "ours", machine.root / "theirs"
    hub.before_sending = lambda name, count: name in SHARDS and count < 2**20 and release.wait(60)
    monkeypatch.setattr("vllm_worker.processes._process_space", lambda: "another host")
    monkeypatch.setattr(lease, "STALE_AFTER", 4)
    with mounted(machine.base, theirs), mounted(machine.base, ours) as requests:
        machine.variables["BASE_PATH"] = str(theirs)
        first = start_fetch(machine, log := machine.root / "log")
        try:
            wait_for(
                lambda: len(list(machine.base.rglob("data"))) == 2 and hub.downloads[SHARDS[1]]
            )
            downloads = set(machine.base.rglob("data"))
            with ThreadPoolExecutor(1) as pool:
                second = pool.submit(machine.resolve, BASE_PATH=ours, LOCAL_CACHE_DIR=machine.root)
                time.sleep(3)
                asked = requests.value
                time.sleep(0.9)
                assert requests.value - asked < 150
                wait_for(lambda: hub.downloads[SHARDS[1]] == 2, what="the take-over")
                assert all(download.exists() for download in downloads)
                release.set()
                assert read(second.result().flags["model"]) == files
            assert first.wait(60) == 0, log.read_text()
        finally:
            release.set()
            first.kill()
            first.wait()
