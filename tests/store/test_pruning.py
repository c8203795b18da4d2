"""The manual's commands for looking into a volume, on caches as the worker writes them."""

import json
import subprocess
import sys
from pathlib import Path

from testbed.harness import worker_environment
from testbed.made_up_models import REPO, tiny_model
from testbed.sources import Hub
from tests.support import COMMAND

HF = (str(Path(sys.executable).with_name("hf")), "cache")


def test_hf_cache_lists_prunes_and_removes(tmp_path):
    cache = ("--cache-dir", str(tmp_path / "huggingface-cache" / "hub"))
    with Hub() as hub:
        variables = {"BASE_PATH": str(tmp_path), "HF_ENDPOINT": hub.url, "MODEL_NAME": REPO}

        def run(*command, **more):
            return subprocess.check_output(
                command, env=worker_environment(**variables, **more), text=True
            )

        def commits():
            listed = json.loads(run(*HF, "ls", "--revisions", "--format", "json", *cache))
            return {entry["revision"] for entry in listed}

        published = []
        for seed in (0, 1):
            published.append(hub.publish(REPO, tiny_model(seed)))
            run(*COMMAND, "fetch", MODEL_REFRESH="true")
        assert commits() == set(published)
        run(*HF, "prune", "--yes", *cache)
        assert commits() == {published[1]}
        assert "Ready to start" in run(*COMMAND, "doctor", HF_HUB_OFFLINE="1")
        run(*HF, "rm", f"model/{REPO}", "--yes", *cache)
        assert not list(tmp_path.rglob("*.safetensors"))
