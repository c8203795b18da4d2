"""Each family starts at the GPU's defaults, with graphs, compiled or not, and completes a job."""

import threading
from pathlib import Path

import pytest

from testbed.made_up_models import REPO
from testbed.real_models import write_small_model
from testbed.rehearsal.stage import ADA, BLACKWELL, HOPPER, START_SECONDS, assert_serves
from testbed.sources import Hub

SPAWNED = "the engine is spawned"
# FlashInfer is the B200's first choice, and its kernels cannot be had here: see docs/rehearsal.md.
WITHOUT_FLASHINFER = {"ATTENTION_BACKEND": "TRITON_ATTN"}


@pytest.mark.parametrize("disk", ["bare", "volume"])
def test_a_job_completes(stage, family, gpus, disk):
    variables = WITHOUT_FLASHINFER if gpus.capability == BLACKWELL.capability else {}
    if disk == "bare":
        variables = {**variables, "BASE_PATH": "/nonexistent"}
    with stage.endpoint(gpus, MODEL_NAME=stage.model(family), **variables) as endpoint:
        assert_serves(endpoint)
        log = endpoint.log
    assert "start failed" not in log
    assert "starting again" not in log
    assert ("torch.compile is off" in log) == (disk == "bare")
    assert "Graph capturing finished" in log
    assert f"tensor parallel size {gpus.count}, of {gpus.count} GPUs" in log
    assert "We must use the `spawn`" not in log
    if family == "qwen35":
        is_older = stage.installation.version < "0.35"
        module = "flash_linear_attention/ops/utils.py" if is_older else "flashinfer/jit/env.py"
        assert f"{module} opened CUDA" in log.partition(SPAWNED)[2]
    else:
        assert SPAWNED not in log


def test_a_model_whose_groups_do_not_split_starts_on_fewer_gpus(stage):
    model = stage.model("awq", intermediate_size=15 * 128)
    with stage.endpoint(ADA.times(2), MODEL_NAME=model, ENFORCE_EAGER="true") as endpoint:
        assert_serves(endpoint)
        assert "tensor parallel size 1, of 2 GPUs" in endpoint.log


def test_a_handlers_file_that_has_opened_cuda_still_gets_an_engine(stage):
    script = stage.folder / "opens_cuda.py"
    script.write_text("import torch, vllm_worker\ntorch.cuda.init()\nvllm_worker.start()\n")
    variables = {"MODEL_NAME": stage.model("llama"), "ENFORCE_EAGER": "true"}
    with stage.endpoint(script=script, **variables) as endpoint:
        assert_serves(endpoint)
        assert "the engine is spawned" in endpoint.log


@pytest.mark.parametrize("gpus", [ADA, HOPPER.times(2)], ids=["ada", "2xhopper"])
def test_a_forked_engine_loads_shards_as_they_land(stage, gpus):
    folder = Path(write_small_model(stage.folder / "model", shards=3, torch_dtype="bfloat16"))
    release = threading.Event()
    with Hub() as hub:
        hub.publish(REPO, {path.name: path for path in folder.iterdir()})
        hub.before_sending = lambda name, count: (
            count == 2**20 and "safet" in name and release.wait()
        )
        variables = {"MODEL_NAME": REPO, "HF_ENDPOINT": hub.url, "LOAD_FORMAT": None}
        with stage.endpoint(gpus, ENFORCE_EAGER="true", **variables) as endpoint:
            try:
                endpoint.wait_log("Initializing model took", START_SECONDS)
            finally:
                release.set()
            assert_serves(endpoint)
            assert "spawn" not in endpoint.log
            assert "vLLM failed to start" not in endpoint.log
