import os

import pytest

from vllm_worker.engine import environment


@pytest.fixture
def prepared(monkeypatch):
    def prepare(*, on_cpu, **given):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", given)
            patch.setattr(environment, "is_cpu_build", lambda: on_cpu)
            environment.prepare_environment({})
        return given

    return prepare


def test_a_cpu_bounds_the_kernel_cache_unless_the_owner_did(prepared):
    name = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
    assert prepared(on_cpu=True)[name] == "160"
    assert prepared(on_cpu=True, **{name: "7"})[name] == "7"


def test_a_gpu_gets_none_of_the_cpus_variables(prepared):
    assert prepared(on_cpu=False) == {"VLLM_NO_USAGE_STATS": "1"}
