"""Starts that must fail, and whose fault the worker takes each for."""

import json
import re
from pathlib import Path

import pytest

from testbed.harness import HANDLER, error_of
from testbed.made_up_models import REPO, config, tiny_model
from testbed.rehearsal.stage import ADA, JOB, START_SECONDS, Gpus
from testbed.sources import Hub
from tests.support import with_mounts

EAGER = {"ENFORCE_EAGER": "true"}
CHECKS_CUDA = """
if __name__ == "__main__":
    import runpod
    from runpod.serverless.modules import rp_system_fitness
    from vllm_worker import start

    rp_system_fitness.gpu_available = lambda: True  # there is no nvidia-smi
    runpod.serverless.register_fitness_check(rp_system_fitness._check_cuda_initialization)
    start()
"""


@pytest.mark.core
def test_weights_that_cannot_fit_are_told_to_the_job_before_any_download(stage):
    with Hub() as hub:
        commit = hub.publish(REPO, tiny_model() | {"config.json": config(torch_dtype="bfloat16")})
        for _, entry in hub.commits[commit].values():
            if "lfs" in entry:
                entry["size"] = entry["lfs"]["size"] = 21 * 10**9
        variables = {"MODEL_NAME": REPO, "HF_ENDPOINT": hub.url, "LOAD_FORMAT": None}
        with stage.endpoint(Gpus(89, 8), **variables) as endpoint:
            first, second = endpoint.run(JOB), endpoint.run(JOB)
            assert endpoint.wait_exit(START_SECONDS) == 1
            error = error_of(endpoint.status(first))
            assert endpoint.status(second)["status"] == "IN_QUEUE"
            assert "importing vLLM" not in endpoint.log
        assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    assert (error["code"], error["retryable"]) == ("model_too_large", False)
    assert "42.0 GB" in error["message"]
    assert "8.6 GB" in error["message"]


@pytest.mark.core
@pytest.mark.parametrize(("visible", "count"), [(None, 3), ("2, 0", 2), ("GPU-0", 3), ("", 0)])
def test_gpus_are_counted_as_cuda_would_without_opening_it(stage, visible, count):
    script = "import os, vllm_worker.engine.device as d; print(len(d.find_device(os.environ).gpus))"
    result = stage.run("-c", script, gpus=ADA.times(3), CUDA_VISIBLE_DEVICES=visible)
    assert result.stdout == f"{count}\n", result.stderr
    assert not stage.cuda_calls.exists()


@pytest.mark.parametrize(
    ("model", "gpus", "variables", "code", "words"),
    [
        pytest.param(
            *("llama", ADA, {"NULL_GPU_FAULT": "failed-init"}),
            *("gpu_unavailable", "driver initialization failed"),
            marks=pytest.mark.core,
        ),
        ("llama", ADA, {"NULL_GPU_DRIVER": "12080"}, "gpu_unavailable", "too old"),
        (
            *("llama", ADA, {"NULL_GPU_FAULT": "old-compiler"}),
            *("gpu_unavailable", "unsupported toolchain"),
        ),
        (
            *("llama", ADA, {"NULL_GPU_FAULT": "neighbour", "GPU_MEMORY_UTILIZATION": "0.5"}),
            *("out_of_memory", "Error in memory profiling"),
        ),
        ("gptoss", Gpus(75, 16), {}, "gpu_unavailable", "Minimum capability"),
    ],
)
def test_a_fault_of_the_gpu_is_the_hosts(stage, model, gpus, variables, code, words):
    variables = {"MODEL_NAME": stage.model(model), **EAGER, **variables}
    result = stage.run(HANDLER[1], "--test_input", gpus=gpus, **variables)
    error = error_of(json.loads(result.stdout))
    assert (error["code"], error["retryable"]) == (code, True), error
    assert words in error["message"]


def test_too_little_shared_memory_is_the_hosts(stage):
    result = stage.run(
        *(HANDLER[1], "--test_input"),
        prefix=with_mounts(sizes={Path("/dev/shm"): "64m"}),
        MODEL_NAME=stage.model("llama"),
        DISTRIBUTED_EXECUTOR_BACKEND="mp",
    )
    error = error_of(json.loads(result.stdout))
    assert (error["code"], error["retryable"]) == ("host_fault", True), error
    assert "--shm-size" in error["hint"]


def test_a_retry_after_vllm_opened_cuda_here_ends_in_the_real_error(stage):
    script = stage.folder / "checks_cuda.py"
    script.write_text(CHECKS_CUDA)
    variables = {"MODEL_NAME": stage.model("qwen35"), "GPU_MEMORY_UTILIZATION": "0.01", **EAGER}
    with stage.endpoint(script=script, **variables) as endpoint:
        first, second = endpoint.run(JOB), endpoint.run(JOB)
        assert endpoint.wait_exit(START_SECONDS) == 1
        assert error_of(endpoint.status(first))["code"] == "out_of_memory"
        assert endpoint.status(second)["status"] == "IN_QUEUE"
        log = endpoint.log
    assert "opened CUDA in the worker's process" in log
    assert log.count("CUDA initialization passed") == 1
    assert log.partition("giving this error to one job")[0].count("out_of_memory") == 3
    assert "host_fault" not in log


def test_more_sequences_than_a_hybrid_has_cache_for_are_named_if_the_owner_set_them(stage):
    variables = {"MAX_NUM_SEQS": "256", "GPU_MEMORY_UTILIZATION": "0.04"}
    with stage.endpoint(MODEL_NAME=stage.model("qwen3next"), **variables) as endpoint:
        error = error_of(endpoint.runsync(JOB, START_SECONDS))
        assert endpoint.log.count("vLLM failed to start") == 1
    assert error["code"] == "out_of_memory"
    assert int(re.search(r"MAX_NUM_SEQS=(\d+) or less", error["hint"])[1]) < 256
