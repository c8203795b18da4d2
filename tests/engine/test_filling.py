"""Every parameter gets a tensor: vLLM's own loader, on models that transformers saved."""

import json
import subprocess
import sys

import pytest

from testbed.harness import ROOT, worker_environment
from vllm_worker.engine.child_faults import Cause
from vllm_worker.engine.faults import explain_start_failure

pytestmark = pytest.mark.engine

WHOLE = [
    *("llama+tied", "llama+untied", "llama+awq", "qwen2", "gpt2", "mixtral", "qwen3_moe"),
    "llama+untied+embed:lm_head",
    "llama+untied+dummy:lm_head",
    "llama+transformers",  # last of all, as it changes transformers' classes
]
LACKING = {
    "llama+untied:lm_head": "no tensor for lm_head.weight.",
    "llama+untied+awq:lm_head": "no tensor for lm_head.weight.",
    "llama+classify": "no tensor for score.weight.",
    "llama:1.mlp.down_proj": "no tensor for model.layers.1.mlp.down_proj.weight.",
    "llama:k_proj": "a part of model.layers.0.self_attn.qkv_proj.weight",
    "llama:1.mlp.up_proj": "for a part of model.layers.1.mlp.gate_up_proj.weight.",
    "llama:model.norm": "model.norm.weight",
    "llama+awq:model.norm": "no tensor for model.norm.weight.",
    "llama+awq:o_proj.scales": "model.layers.0.self_attn.o_proj.scales",
    "llama+awq:1.self_attn.v_proj.qzeros": "a part of model.layers.1.self_attn.qkv_proj.qzeros.",
    "qwen2:bias": "model.layers.0.self_attn.qkv_proj.bias",
    "gpt2:1.attn.c_proj.weight": "h.1.attn.c_proj.weight",
    "mixtral:1.block_sparse_moe.experts.2.w3": "an expert in model.layers.1.",
}


@pytest.fixture(scope="module")
def verdicts():
    command = [sys.executable, "-m", "testbed.loading", *LACKING, *WHOLE]
    variables = worker_environment(GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
    printed = subprocess.check_output(command, cwd=ROOT, env=variables, text=True)
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("case", WHOLE)
def test_a_model_with_all_that_it_needs_loads(verdicts, case):
    assert verdicts[case] is None


@pytest.mark.parametrize("case", LACKING)
def test_a_missing_tensor_is_named(verdicts, case):
    error = explain_start_failure(Cause(("ValueError",), str(verdicts[case])))
    assert LACKING[case] in error.message
    assert error.code == "weights_unusable"
