"""The manual's commands for looking into a volume, on caches as the worker writes them."""

import json
import sys
from pathlib import Path

from testbed.made_up_models import REPO, tiny_model

HF = (str(Path(sys.executable).with_name("hf")), "cache")


def test_hf_cache_lists_prunes_and_removes(machine, hub):
    def hf(*arguments):
        result = machine.run([*HF, *arguments, "--cache-dir", machine.volume])
        assert result.returncode == 0, result.stderr
        return result.stdout

    def commits():
        listed = json.loads(hf("ls", "--revisions", "--format", "json"))
        return {entry["revision"] for entry in listed}

    published = []
    for seed in (0, 1):
        published.append(hub.publish(REPO, tiny_model(seed)))
        assert machine.command("fetch", MODEL_REFRESH="true").returncode == 0
    assert commits() == set(published)
    hf("prune", "--yes")
    assert commits() == {published[1]}
    doctor = machine.command("doctor", HF_HUB_OFFLINE="1")
    assert (doctor.returncode, "Ready to start" in doctor.stdout) == (0, True)
    hf("rm", f"model/{REPO}", "--yes")
    assert not list(machine.base.rglob("*.safetensors"))
