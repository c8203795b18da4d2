import subprocess
import sys

import pytest

from testbed.harness import worker_environment
from testbed.released import FIRST, LAST, released
from vllm_worker.engine import device
from vllm_worker.settings import load_settings
from vllm_worker.startup.compile_cache import choice
from vllm_worker.vllm_facts.facts import load_facts

FIRST_CACHE = """
import pathlib, sys, types
from vllm_worker.boot.start import _startup_cache
from vllm_worker.engine import device

root = pathlib.Path(sys.argv[1])
device.is_cpu_build, device._NVIDIA = lambda: False, root / "nvidia"
flags = {"tool_call_parser": "hermes", "served_model_name": ["org/model"]}
cache = _startup_cache(types.SimpleNamespace(
    model="org/model", flags=flags, startup_cache=True,
    local_cache_dir=root / "local", base_path=root / "volume",
))
"""
LAST_CACHE = """
import sys
from vllm_worker.engine.device import Device, Gpu
from vllm_worker.facts import load_facts
from vllm_worker.settings import load_settings
from vllm_worker.startup.cache_choice import choose_cache

variables = {"MODEL_NAME": "org/model", "TOOL_CALL_PARSER": "hermes"}
variables |= {"BASE_PATH": sys.argv[1] + "/volume", "LOCAL_CACHE_DIR": sys.argv[1] + "/local"}
host = Device(False, (Gpu("NVIDIA L40", (8, 9), 48 * 2**30),))
cache = choose_cache(load_settings(variables, load_facts()), load_facts(), host)
"""
PUBLISH = """
(cache.folder / "vllm" / "startup_plan").mkdir(parents=True)
(cache.folder / "vllm" / "startup_plan" / "plan.json").write_text("{}")
assert cache.publish("identity", frozenset())
print(cache.folder)
"""


@pytest.fixture
def choose(tmp_path, monkeypatch):
    (tmp_path / "volume").mkdir()
    (tmp_path / "nvidia/gpus/0").mkdir(parents=True)
    monkeypatch.setattr(device, "_NVIDIA", tmp_path / "nvidia")
    places = {"BASE_PATH": str(tmp_path / "volume"), "LOCAL_CACHE_DIR": str(tmp_path / "local")}

    def on(gpu="NVIDIA L40", driver="580.65.06", **variables):
        host = device.Device(False, (device.Gpu(gpu, (8, 9), 48 * 2**30),))
        (tmp_path / "nvidia/gpus/0/information").write_text(f"Model: \t\t {gpu}\nIRQ: 1\n")
        (tmp_path / "nvidia/version").write_text(f"NVRM version: NVIDIA UNIX {driver}\nGCC\n")
        settings = load_settings({"MODEL_NAME": "org/model", **places, **variables}, load_facts())
        return choice.choose_cache(settings, load_facts(), host)

    return on


def test_the_key_follows_what_compiled_code_depends_on_and_no_more(choose):
    assert choose(driver="595.45.04") == choose()
    assert choose(TOOL_CALL_PARSER="hermes", CUSTOM_CHAT_TEMPLATE="{{ messages }}") == choose()
    assert choose(gpu="NVIDIA L4") != choose()
    assert choose(DTYPE="float16") != choose()


@pytest.mark.parametrize("commit", [FIRST, LAST])
def test_an_archive_of_a_release_opens_whole_at_its_own_path(commit, choose, tmp_path):
    todays = choose(TOOL_CALL_PARSER="hermes")
    folder = subprocess.check_output(
        [
            sys.executable,
            "-c",
            (FIRST_CACHE if commit == FIRST else LAST_CACHE) + PUBLISH,
            tmp_path,
        ],
        env=worker_environment(PYTHONPATH=str(released("src", commit))),
        text=True,
    ).strip()
    (tmp_path / "local").rename(tmp_path / "the last container's disk")
    cache = choose(TOOL_CALL_PARSER="hermes")
    assert str(cache.folder) == folder
    assert (cache == todays) == (commit == LAST)  # the first release had another key
    assert cache.restore("identity") == "hit"
    assert cache.listing() == {"vllm/startup_plan/plan.json"}
