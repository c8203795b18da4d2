"""Adapters against PEFT's own logprobs, on real vLLM with two ranks."""

import math
import shutil

import pytest

from testbed.harness import Endpoint, error_of
from testbed.real_models import write_small_model
from testbed.reference import edit_tensors, load_model, peft_adapter, prompt_logprobs
from tests.startup.arriving_weights import logprobs, logprobs_of_an_early_start
from tests.support import TWO_RANKS

pytestmark = pytest.mark.engine

PROMPT = [504, 3575, 282, 4649, 314, 7042, 28, 284]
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
    return write_small_model(tmp_path_factory.mktemp("base"), shards=3, **sizes)


@pytest.fixture(scope="module")
def trained(base, shelf):
    """The models of PEFT and transformers, by the name that a job gives."""
    models = {
        name: peft_adapter(load_model(base), shelf / name, **c) for name, c in TRAINED.items()
    }
    return models | {None: load_model(base)}


@pytest.fixture(scope="module")
def worker(base, shelf, trained):
    with Endpoint(
        MODEL_NAME=base,
        LORA_MODULES=f"linear={shelf / 'linear'}",
        LORA_SOURCES=str(shelf),
        MAX_LORAS="3",
        MAX_LORA_RANK="8",
        MAX_CPU_LORAS="3",
        ALLOWED_ROUTES="/v1/load_lora_adapter",
        VLLM_ALLOW_RUNTIME_LORA_UPDATING="true",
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
    long = [worker.run(job(name, max_tokens=1000, stream=True)) for name in TRAINED]
    for each in long:
        worker.wait_streaming(each)
    jobs = {name: worker.run(job(name)) for name in trained}
    replies = {name: worker.wait(each) for name, each in jobs.items()}
    assert {worker.status(each)["status"] for each in long} == {"IN_PROGRESS"}
    for each in long:
        worker.cancel(each)
    for name, reply in replies.items():
        assert_is_from(trained[name], reply)


def variant(shelf, name, source, edit):
    """A copy of an adapter, with `edit` applied to each tensor's name and numbers."""
    shutil.copytree(shelf / source, shelf / name)
    return edit_tensors(shelf / name, lambda saved: dict(edit(*item) for item in saved.items()))


def test_names_that_lack_a_prefix_are_repaired_also_when_vllm_reads_them_again(
    worker, shelf, trained
):
    variant(shelf, "bare", "patterns", lambda n, t: (n.replace("model.layers", "layers"), t))
    for name in ("bare", *TRAINED, "bare"):  # more than the engine's memory holds
        assert_is_from(trained["patterns" if name == "bare" else name], worker.runsync(job(name)))


def test_no_list_names_an_adapter_from_the_sources(worker):
    running = [worker.run(job(name, max_tokens=1000, stream=True)) for name in TRAINED]
    for each in running:
        worker.wait_streaming(each)
    routes = ("/metrics", "/v1/models", "/worker/status", "/load")
    shown = {route: str(worker.runsync({"route": route})["output"]) for route in routes}
    shown["a wrong name"] = worker.runsync(job("pattern"))["error"]
    for each in running:
        worker.cancel(each)
    assert 'running_lora_adapters="linear"' in shown["/metrics"]  # the owner's, which are listed
    assert [route for route, text in shown.items() if "patterns" in text] == []


def test_an_adapter_called_text_does_not_answer_other_callers(worker, shelf):
    def scores(**fields):
        messages = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
        body = {"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True}
        [output] = worker.runsync({"openai_input": body | fields})["output"]
        return pytest.approx(output["choices"][0]["logprobs"]["content"][0]["logprob"], abs=1e-4)

    shutil.copytree(shelf / "ends", shelf / "text")
    of_the_model = scores().expected
    assert scores(model="text") != of_the_model
    assert scores() == of_the_model


def with_a_new_last_token(name, tensor):
    """Only the second rank holds that row, so the first finds nothing wrong."""
    if "lm_head.base_layer" in name:
        tensor[-1] += 1
    return name, tensor


BROKEN = {
    "narrower": ("linear", lambda n, t: (n, t[:32] if "v_proj.lora_B" in n else t), "32 outputs"),
    "diverged": ("linear", lambda n, t: (n, t * math.nan if "1.mlp.up" in n else t), "hold NaN"),
    "astray": ("linear", lambda n, t: (n.replace("1.self_attn", "1.attn"), t), "layers.1.attn"),
    "new-token": ("ends", with_a_new_last_token, "its own lm_head"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_an_adapter_that_would_apply_in_part_is_refused_and_harms_no_one(
    worker, shelf, trained, name
):
    source, edit, words = BROKEN[name]
    variant(shelf, name, source, edit)
    error = error_of(worker.runsync(job(name)))
    assert (error["code"], error["retryable"]) == ("adapter_unusable", False)
    assert words in error["message"]
    assert_is_from(trained[source], worker.runsync(job(source)))


def test_vllms_own_route_refuses_it_too_and_keeps_the_one_it_would_replace(worker, shelf, trained):
    folder = variant(shelf, "replacement", *BROKEN["astray"][:2])
    body = {"lora_name": "linear", "lora_path": str(folder), "load_inplace": True}
    error = error_of(worker.runsync({"route": "/v1/load_lora_adapter", "body": body}))
    assert error["code"] == "adapter_unusable"
    assert "layers.1.attn" in error["message"]
    assert_is_from(trained["linear"], worker.runsync(job("linear")))


def test_two_ranks_that_are_built_while_the_weights_arrive_give_the_same_logprobs(worker, base):
    """These are spawned, so they must learn from the plugin that they have to wait."""
    spawned = TWO_RANKS | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    assert logprobs_of_an_early_start(base, **spawned) == logprobs(worker)
