"""No job is answered by an engine that loaded a cached file whose bytes had changed."""

import sys

import pytest

from testbed.harness import START_TIMEOUT, Endpoint
from testbed.made_up_models import REPO
from testbed.real_models import write_small_model
from testbed.sources import Hub, zero_some
from tests.support import COMMAND, Process

JOB = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
# A disk so slow that the engine is up before the first hash is done. Under the second engine,
# another worker writes a shard again after it was hashed.
SLOW_HASHING = """
import os, sys, time
from pathlib import Path
from vllm_worker import start
from vllm_worker.startup.models.preparation import FilePreparation
from vllm_worker.store.audit import Audit

engine_is_up = Path(os.environ["LOCAL_CACHE_DIR"], "engine-is-up")
run, audited, engines = Audit.run, FilePreparation.audited, []

def slow_run(self, memory):
    while not engine_is_up.exists():
        time.sleep(0.05)
    run(self, memory)

def telling(self):
    engine_is_up.touch()
    engines.append(self)
    if len(engines) == 2:
        while not self.latest().is_audited:
            time.sleep(0.05)
        shard = self.latest().models.weight_files[0]
        shard.write_bytes(shard.read_bytes())
    return audited(self)

Audit.run, FilePreparation.audited = slow_run, telling
start()
"""


@pytest.mark.engine
def test_an_engine_that_was_built_on_changed_bytes_is_replaced_before_the_first_job(tmp_path):
    write_small_model(folder := tmp_path / "model", shards=3)
    files = {path.name: path for path in folder.iterdir()}
    shard = min(name for name in files if name.endswith(".safetensors"))
    with Hub() as hub:
        hub.publish(REPO, files)
        disk = {"LOCAL_CACHE_DIR": str(tmp_path / "disk"), "HF_HOME": None, "HF_HUB_CACHE": None}
        variables = {"MODEL_NAME": REPO, "HF_ENDPOINT": hub.url, **disk}
        with Process([*COMMAND, "fetch"], BASE_PATH=None, **variables) as fetch:
            assert fetch.wait() == 0, fetch.stderr
        [cached] = (tmp_path / "disk/hub").glob(f"*/snapshots/*/{shard}")
        zero_some(cached)
        hub.requests.clear()
        with Endpoint(command=[sys.executable, "-c", SLOW_HASHING], **variables) as endpoint:
            assert endpoint.runsync(JOB, START_TIMEOUT)["status"] == "COMPLETED"
            before, _, after = endpoint.log.partition(f"{shard} does not have the checksum")
        assert set(hub.downloads) == {shard}
    assert cached.read_bytes() == files[shard].read_bytes()
    assert "into the engine" in before
    assert "ready in" not in before
    second, _, third = after.partition("was written to while the engine loaded it")
    assert "into the engine" in second
    assert "ready in" not in second
    assert "into the engine" in third
