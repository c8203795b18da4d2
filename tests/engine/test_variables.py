import os

from vllm_worker.engine.device import Device
from vllm_worker.engine.variables import engine_variables
from vllm_worker.settings import Settings
from vllm_worker.startup.compile_cache.cache import StartupCache
from vllm_worker.startup.library_environment import prepare_for_engine


def test_a_cpu_bounds_the_kernel_cache_unless_the_owner_did(monkeypatch, tmp_path):
    def prepared(**given):
        monkeypatch.setattr(os, "environ", given)
        settings = Settings(model="org/model", variables=dict(given))
        prepare_for_engine(settings, Device(is_cpu=True), StartupCache(tmp_path, None, "key"))
        monkeypatch.undo()
        return given

    name = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
    assert prepared()[name] == "160"
    assert prepared(**{name: "7"})[name] == "7"


def test_a_gpu_gets_none_of_the_cpus_variables_and_no_start_up_plan():
    assert engine_variables({}, on_cpu=False) == {"VLLM_NO_USAGE_STATS": "1"}
