"""A worker with nowhere to keep compiled code waits for no compiler, at its start or after it."""

import pytest

from testbed.harness import error_of, wait_for
from testbed.rehearsal.installation import PINNED
from testbed.rehearsal.stage import ADA, BLACKWELL_RTX, JOB, START_SECONDS, assert_serves
from tests.rehearsal.matrix import NEWEST

BARE = {"BASE_PATH": "/nonexistent", "TRITON_CACHE_DIR": None}
SEEDED = {"max_tokens": 300, "ignore_eos": True, "top_p": 0.9, "seed": 1}
# It notes each kernel that the engine's own process compiles, or takes from Triton's cache.
NOTING = """
import vllm_worker
from vllm_worker.engine.patches.import_hooks import patch_module

def note(src, cache_hit, **_):
    print("kernel from the cache:" if cache_hit else "kernel compiled:", src.name, flush=True)

patch_module("triton.knobs", lambda knobs: setattr(knobs.compilation, "listener", note))
vllm_worker.start()
"""
FAILS_UNCOMPILED = """
import vllm_worker
from vllm_worker.engine.patches.import_hooks import patch_module

def spoil(module):
    load = module.Worker.load_model
    def load_model(worker, *args, **options):
        assert worker.vllm_config.compilation_config.mode, "this model must be compiled"
        return load(worker, *args, **options)
    module.Worker.load_model = load_model

patch_module("vllm.v1.worker.gpu_worker", spoil)
vllm_worker.start()
"""


def script_of(stage, code):
    (stage.folder / "script.py").write_text(code)
    return stage.folder / "script.py"


@pytest.mark.parametrize(
    ("version", "gpus"),
    [pytest.param(PINNED, ADA, marks=pytest.mark.core), (NEWEST, BLACKWELL_RTX)],
    ids=["pinned", "newest"],
)
def test_the_engines_process_compiles_no_kernel(stage, gpus):
    variables = {"MODEL_NAME": stage.model("llama"), **BARE}
    with stage.endpoint(gpus, script_of(stage, NOTING), **variables) as endpoint:
        assert_serves(endpoint)
        assert "torch.compile is off" in endpoint.log
        assert "Graph capturing finished" in endpoint.log
        last_kernel = "_topp_sb_mask_kernel" if stage.installation.version == PINNED else "_filter_"

        def has_left_sorting():
            reply = endpoint.runsync({"prompt": "Hello", "sampling_params": SEEDED})
            assert reply["status"] == "COMPLETED", reply
            return f"kernel from the cache: {last_kernel}" in endpoint.log

        wait_for(has_left_sorting, 600)
        assert "kernel compiled:" not in endpoint.log


def test_a_start_that_fails_uncompiled_is_made_again_compiled(stage):
    script = script_of(stage, FAILS_UNCOMPILED)
    variables = {"MODEL_NAME": stage.model("llama"), "BASE_PATH": "/nonexistent"}
    with stage.endpoint(script=script, **variables) as endpoint:
        assert_serves(endpoint)
        assert "because the start without it failed" in endpoint.log
        assert "torch.compile took" in endpoint.log
    with stage.endpoint(script=script, TORCH_COMPILE="false", **variables) as endpoint:
        error = error_of(endpoint.runsync(JOB, START_SECONDS))
        assert "this model must be compiled" in error["message"]
