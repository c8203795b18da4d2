import errno
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from testbed.harness import wait_for
from testbed.made_up_models import REPO, SHARDS, read, tiny_model
from testbed.object_volume import mounted
from tests.store.background_fetch import exit_status, start_fetch
from tests.support import COMMAND
from vllm_worker.store.cache import lease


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
        statuses = [exit_status(worker) for worker in workers]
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
        os.kill(first.pid, blow)
        release.set()
        view = machine.resolve().flags["model"]
        assert "taking over" in caplog.text
        assert not list(machine.volume.rglob("*.incomplete"))
        if blow == signal.SIGSTOP:
            os.kill(first.pid, signal.SIGCONT)
            assert exit_status(first) == 0
        assert read(view) == tiny_model()
    finally:
        first.kill()
        first.join()


def test_racing_and_killed_workers_without_locks_never_yield_a_wrong_file(machine):
    result = machine.run([COMMAND[0], "-c", "from testbed.kill_rounds import run; exit(run(4))"])
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("has_links", [True, False])
def test_where_a_rename_is_a_copy_two_downloaders_copy_each_file_once(
    machine, hub, monkeypatch, has_links
):
    hub.publish(REPO, files := tiny_model(shard_size=2**20))
    copies, finish, rename = [], threading.Event(), Path.replace

    def copy_slowly(source, target):
        if source.is_symlink() or source.stat().st_size < 2**20:
            return rename(source, target)
        content = source.read_bytes()
        with target.open("wb") as file:
            copies.append(target)
            finish.wait(60)
            file.write(content)
        source.unlink()

    def link_off_the_volume(path, target):
        if path.is_relative_to(machine.base):
            raise OSError(errno.EOPNOTSUPP, "objects have no links")
        os.symlink(target, path)

    monkeypatch.setattr(Path, "replace", copy_slowly)
    if not has_links:
        monkeypatch.setattr(Path, "symlink_to", link_off_the_volume)
    with ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(machine.resolve)
            wait_for(lambda: len(copies) == len(SHARDS))
            next(machine.base.rglob("*.weights.lease")).unlink()  # as good as a take-over
            second = pool.submit(machine.resolve, LOCAL_CACHE_DIR=machine.root / "second")
            wait_for(lambda: all(hub.downloads[shard] == 2 for shard in SHARDS))
            time.sleep(0.5)
        finally:
            finish.set()
        assert read(first.result().flags["model"]) == read(second.result().flags["model"]) == files
    assert len(copies) == len(SHARDS)
    assert not list(machine.base.rglob("*.lease"))


def copy_unseen(source, store, mount):
    """As another host would, just after `mount` has listed each folder."""
    for folder, _, _ in os.walk(source):
        inner = os.path.relpath(folder, source)
        (store / inner).mkdir(exist_ok=True)
        assert not os.listdir(mount / inner)
    shutil.copytree(source, store, dirs_exist_ok=True)


def test_a_model_that_a_stale_listing_hides_is_found_by_name(machine, hub, fuse):
    hub.publish(REPO, files := tiny_model())
    ours, theirs = machine.root / "ours", machine.root / "theirs"
    theirs.mkdir()
    machine.resolve(BASE_PATH=theirs, LOCAL_CACHE_DIR=machine.root / "their-disk")
    with mounted(machine.base, ours):
        copy_unseen(theirs, machine.base, ours)
        assert read(machine.resolve(BASE_PATH=ours).flags["model"]) == files
    assert hub.downloads == dict.fromkeys(files, 1)


def test_plain_files_that_a_stale_listing_hides_are_found_by_name(machine, hub, fuse):
    hub.publish(REPO, files := tiny_model())
    ours, theirs = machine.root / "ours", machine.root / "theirs"
    fetch_to = ["fetch", "--model-uri", REPO, "--local-dir"]
    assert machine.command(*fetch_to, theirs).returncode == 0
    with mounted(machine.base, ours):
        copy_unseen(theirs, machine.base, ours)
        result = machine.command(*fetch_to, ours)
    assert result.returncode == 0, result.stderr
    assert hub.downloads == dict.fromkeys(files, 1)


def test_on_a_volume_of_objects_a_waiter_spoils_nothing_and_asks_little(
    machine, hub, monkeypatch, caplog, fuse
):
    caplog.set_level("INFO", lease.__name__)
    hub.publish(REPO, files := tiny_model(shard_size=3 * 2**20))
    release, ours, theirs = threading.Event(), machine.root / "ours", machine.root / "theirs"
    hub.before_sending = lambda name, count: name in SHARDS and count < 2**20 and release.wait(60)
    monkeypatch.setattr("vllm_worker.system.processes._process_space", lambda: "another host")
    monkeypatch.setattr(lease, "STALE_AFTER", 5)
    with mounted(machine.base, theirs), mounted(machine.base, ours) as requests:
        machine.variables["BASE_PATH"] = str(theirs)
        first = start_fetch(machine, log := machine.root / "log")
        try:
            wait_for(lambda: all(hub.downloads[shard] for shard in SHARDS))
            downloads = set(machine.base.rglob("data"))
            assert len(downloads) == len(SHARDS)
            with ThreadPoolExecutor(1) as pool:
                second = pool.submit(machine.resolve, BASE_PATH=ours, LOCAL_CACHE_DIR=machine.root)
                wait_for(lambda: "Waiting for another" in caplog.text)
                time.sleep(3)
                asked = requests.value
                time.sleep(0.9)
                assert requests.value - asked < 150
                wait_for(lambda: hub.downloads[SHARDS[1]] == 2, what="the take-over")
                assert all(download.exists() for download in downloads)
                release.set()
                assert read(second.result().flags["model"]) == files
            assert exit_status(first) == 0, log.read_text()
        finally:
            release.set()
            first.kill()
            first.join()
