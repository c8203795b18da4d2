"""Adapters against PEFT's own logprobs, on real vLLM with two ranks."""

import pytest

from testbed.harness import Endpoint
from testbed.peft_adapters import peft_adapter, prompt_logprobs
from testbed.real_models import write_small_model

pytestmark = pytest.mark.engine

PROMPT = [504, 3575, 282, 4649, 314, 7042, 28, 284]
TWO_RANKS = {
    "TENSOR_PARALLEL_SIZE": "2",
    "KV_CACHE_MEMORY_BYTES": str(2**27),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
TRAINED = {
    "linear": {"target_modules": "all-linear", "use_rslora": True},
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "down_proj"],
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {"layers.1.mlp.down_proj": 40},
    },
    "ends": {"target_modules": ["embed_tokens", "lm_head"]},
}


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("shelf")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """With one key head, which both ranks then hold."""
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 1, "tie_word_embeddings": False}
    return write_small_model(tmp_path_factory.mktemp("base"), **sizes)


@pytest.fixture(scope="module")
def trained(base, shelf):
    """The models of PEFT and transformers, by the name that a job gives."""
    from transformers import AutoModelForCausalLM

    load = AutoModelForCausalLM.from_pretrained
    models = {name: peft_adapter(load(base), shelf / name, **c) for name, c in TRAINED.items()}
    return models | {None: load(base)}


@pytest.fixture(scope="module")
def worker(base, shelf, trained):
    with Endpoint(
        MODEL_NAME=base,
        LORA_MODULES=f"linear={shelf / 'linear'}",
        LORA_SOURCES=str(shelf),
        MAX_LORAS="3",
        MAX_LORA_RANK="8",
        **TWO_RANKS,
    ) as running:
        yield running.wait_ready()


def job(model, **changes):
    ask = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    ask |= {"logprobs": 0, "echo": True, "return_token_ids": True, "model": model}
    return {"route": "/v1/completions", "body": ask | changes}


def assert_is_from(reference, reply):
    assert reply["status"] == "COMPLETED", reply
    [choice] = reply["output"][0]["choices"]
    expected = prompt_logprobs(reference, PROMPT + choice["token_ids"])
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=2e-3)


def test_each_job_of_a_mixed_batch_gets_its_own_adapter_or_none(worker, trained):
    long = [worker.run(job(name, max_tokens=900, stream=True)) for name in TRAINED]
    for each in long:
        worker.wait_streaming(each)
    jobs = {name: worker.run(job(name)) for name in trained}
    replies = {name: worker.wait(each) for name, each in jobs.items()}
    assert {worker.status(each)["status"] for each in long} == {"IN_PROGRESS"}
    for each in long:
        worker.cancel(each)
    for name, reply in replies.items():
        assert_is_from(trained[name], reply)
