"""One folder, mended step by step under one real worker: no step gives a wrong answer."""

import json
import math

import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from testbed.harness import Endpoint, error_of
from testbed.real_models import write_small_model

pytestmark = pytest.mark.engine

ASK = {"prompt": "The capital of France is", "max_tokens": 40, "ignore_eos": True}
POISON = " banana"
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """The worker on the last state of the folder, and its errors on those before."""
    folder = tmp_path_factory.mktemp("model")
    write_small_model(folder, tie_word_embeddings=False, max_position_embeddings=256)
    whole = load_file(folder / "model.safetensors")

    def save(step, tensors):
        save_file(tensors, folder / "next", {"format": "pt", "step": step})
        (folder / "next").replace(folder / "model.safetensors")

    save("lacking", {name: tensor for name, tensor in whole.items() if "k_proj" not in name})
    variables = {"DTYPE": "float16", "ROPE_SCALING": json.dumps(YARN), "MAX_MODEL_LEN": None}
    with Endpoint(MODEL_NAME=str(folder), STARTUP_FAULT_IDLE_TIMEOUT="600", **variables) as worker:
        errors = {"lacking": error_of(worker.wait_ready().runsync(ASK, timeout=300))}
        save("overflowing", whole | {name: 1000 * whole[name] for name in whole if ".mlp." in name})
        errors["overflowing"] = error_of(worker.runsync(ASK, timeout=300))
        (token,) = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(POISON).ids
        whole["model.embed_tokens.weight"][token] = 1e6
        save("one token overflows", whole)
        reply = worker.runsync(ASK | {"max_tokens": 1}, timeout=300)
        assert reply["status"] == "COMPLETED", (reply, errors)
        yield worker, errors, token


@pytest.fixture
def worker(steps):
    return steps[0]


def test_a_missing_tensor_stops_the_start(steps):
    error = steps[1]["lacking"]
    assert (error["code"], error["retryable"]) == ("weights_unusable", False)
    assert "model.layers.0.self_attn.qkv_proj.weight" in error["message"]


def test_a_model_that_overflows_at_once_stops_the_start(steps):
    error = steps[1]["overflowing"]
    assert (error["code"], error["retryable"]) == ("not_a_number", False)
    assert "NaN (not a number) on a plain first prompt, with DTYPE=float16" in error["message"]
    assert "DTYPE=bfloat16" in error["hint"]


@pytest.mark.parametrize(
    "more",
    [{}, {"temperature": 0}, {"logprobs": 2}, {"prompt_logprobs": 1}, {"stream": True}, {"n": 2}],
)
def test_a_job_that_overflows_fails(worker, more):
    error = error_of(worker.runsync(ASK | {"prompt": f"A{POISON} is"} | more))
    assert (error["code"], error["retryable"]) == ("not_a_number", False)
    assert "NaN (not a number) for this job, with DTYPE=float16" in error["message"]


def test_one_that_overflows_midway_fails_alone(steps):
    worker, _, token = steps
    sound = ASK | {"temperature": 0, "logprobs": 1}
    before = worker.runsync(sound)["output"][0]["choices"][0]
    jobs = [worker.run(job) for job in (sound, ASK | {"logit_bias": {token: 100}}, sound)]
    first, spoilt, last = map(worker.wait, jobs)
    assert error_of(spoilt)["code"] == "not_a_number"
    for reply in (first, last, worker.runsync(sound)):
        scores = reply["output"][0]["choices"][0]["logprobs"]["token_logprobs"]
        assert all(map(math.isfinite, scores))
        assert scores[0] == pytest.approx(before["logprobs"]["token_logprobs"][0], abs=0.01)
    assert worker.worker_status()["load"]["running"] == 0


def test_the_special_token_0_is_not_taken_for_nan(worker):
    reply = worker.runsync(ASK | {"logit_bias": {0: 100}})
    assert reply["output"][0]["usage"]["output"] == ASK["max_tokens"]


def test_rope_scaling_reaches_the_engine(worker):
    assert worker.worker_status()["context_length"] == 1024
    assert "'rope_theta': 100000" in worker.log
