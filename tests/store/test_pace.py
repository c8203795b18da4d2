"""A download that will outlast start-up's time limits says so while there is time to act."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.made_up_models import REPO, SHARDS, tiny_model
from vllm_worker.startup.models import download_pace
from vllm_worker.startup.models.model_files import resolve_models
from vllm_worker.store.cache import lease
from vllm_worker.store.download import transfer

ON_RUNPOD = {"RUNPOD_ENDPOINT_ID": "endpoint"}


@pytest.fixture
def warnings(machine, caplog, monkeypatch):
    def after(seconds_left, age=0, **variables):
        monkeypatch.setattr(download_pace, "process_age", lambda: age)
        warn = download_pace.PaceWarning(machine.settings(**variables))
        caplog.clear()
        warn(seconds_left)
        warn(seconds_left)
        return [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]

    return after


def test_runpods_seven_minutes_are_named_once_with_a_value_that_would_do(warnings):
    assert warnings(300, **ON_RUNPOD) == []
    [warning] = warnings(300, age=200, **ON_RUNPOD)
    assert "at 420 s RunPod marks the worker unhealthy" in warning
    assert "RUNPOD_INIT_TIMEOUT=1080 " in warning


def test_a_limit_that_was_raised_or_does_not_apply_is_not_warned_of(warnings):
    assert warnings(500, RUNPOD_INIT_TIMEOUT=1800, **ON_RUNPOD) == []
    assert warnings(500) == []


def test_the_workers_own_limit_is_warned_of_too(warnings):
    [warning] = warnings(2000)
    assert "Set VLLM_STARTUP_TIMEOUT=" in warning


def test_a_value_that_only_runpod_may_understand_stops_nothing(machine):
    [warning] = machine.settings(RUNPOD_INIT_TIMEOUT="soon").warnings
    assert "RUNPOD_INIT_TIMEOUT" in warning


def test_the_downloader_and_a_worker_that_waits_for_it_both_learn_the_pace(
    machine, hub, monkeypatch
):
    monkeypatch.setattr(transfer, "_LOG_EVERY", 0.1)
    monkeypatch.setattr(lease, "_LOG_EVERY", 0.1)
    monkeypatch.setattr(lease, "STALE_AFTER", 3)
    files = tiny_model(shard_size=8 * 2**20)
    hub.publish(REPO, files)

    def trickle(request):
        if not request.path.endswith(SHARDS[0]):
            return False
        request.reply(200, b"", len(shard := files[SHARDS[0]]))
        for at in range(0, len(shard), 2**20):
            request.wfile.write(shard[at : at + 2**20])
            time.sleep(0.3)
        return True

    def estimates(number):
        told, settings = [], machine.settings(LOCAL_CACHE_DIR=machine.root / str(number))
        resolve_models(settings, machine.facts, on_pace=told.append)
        return told

    hub.intercept = trickle
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(estimates, range(2)))
    assert hub.downloads[SHARDS[0]] == 1
