"""Training folders and adapters on real vLLM. Each adapter must change the logprobs."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import httpx
import pytest

from testbed.harness import START_TIMEOUT, Endpoint, error_of, wait_for
from testbed.made_up_models import INDEX, as_json
from testbed.real_models import write_adapter, write_small_model
from testbed.sources import Hub
from tests.features.support import QUESTION, output_of
from tests.support import COMMAND, Process, free_port

pytestmark = pytest.mark.engine

ASK = {"prompt": "The capital of France is", "max_tokens": 2, "temperature": 0, "logprobs": 2}
PLAIN_TURNS = "{% for m in messages %}Q: {{ m.content }}{% endfor %} A:"


def logprobs(worker, model=None):
    reply = output_of(worker, ASK | {"model": model})
    assert model in (None, reply["model"])
    return json.dumps(reply["choices"][0]["logprobs"]["top_logprobs"])


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    return tmp_path_factory.mktemp("volume")


@pytest.fixture(scope="module")
def hub():
    with Hub() as server:
        yield server


@pytest.fixture(scope="module")
def worker(volume, hub):
    """On a folder with every flaw that can be repaired, named by a pod's path."""
    folder = volume / "a-run/out"
    write_small_model(folder, shards=2, architectures=["FSDPLlamaForCausalLM"])
    write_adapter(folder)
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig")
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0.7,}')
    (folder / INDEX).write_bytes(as_json(weight_map={"a": "model-00001-of-00004.safetensors"}))
    write_adapter(volume / "wide", 1, rank=64)
    (volume / "wide/tokenizer_config.json").write_bytes(as_json(chat_template=PLAIN_TURNS))
    with Endpoint(
        MODEL_NAME="/workspace/a-run/out",
        BASE_PATH=str(volume),
        HF_ENDPOINT=hub.url,
        LORA_MODULES=f"wide={volume / 'wide'}",
        LORA_SOURCES=f"{volume / 'shelf'},acme/*",
        MAX_LORA_RANK="16",  # as the console sends
        MAX_LORAS="2",
        MAX_CPU_LORAS="2",
    ) as running:
        yield running.wait_ready()


def test_the_folder_serves_and_so_does_an_adapter_of_rank_64(worker):
    assert logprobs(worker) != logprobs(worker, "wide")
    assert "generation_config.json has a trailing comma" in worker.log


def test_an_adapter_is_found_when_it_comes_and_again_when_it_is_replaced(worker, volume):
    assert error_of(worker.runsync(ASK | {"model": "team/late"}))["code"] == "unknown_model"
    seen = {logprobs(worker)}
    for seed in (2, 3):
        write_adapter(volume / "shelf/team/late", seed)
        seen.add(logprobs(worker, "team/late"))
    assert len(seen) == 3
    assert "team/late" not in str(output_of(worker, {"route": "/v1/models"}))


def test_more_adapters_at_once_than_the_engine_holds_each_give_their_own(worker, hub, tmp_path):
    names = [f"acme/customer-{number}" for number in range(5)]
    for seed, name in enumerate(names):
        hub.publish(name, write_adapter(tmp_path / name, 10 + seed))
    with ThreadPoolExecutor(10) as pool:
        tokens = [
            list(json.loads(each)[0]) for each in pool.map(lambda n: logprobs(worker, n), names * 2)
        ]
    assert tokens == [list(json.loads(logprobs(worker, name))[0]) for name in names] * 2
    assert len({str(each) for each in tokens}) == 5


def test_jobs_that_wait_for_a_silent_hub_hold_up_no_other(worker, hub, tmp_path, monkeypatch):
    for name in ("acme/loaded", "acme/cold"):
        hub.publish(name, write_adapter(tmp_path / name))
    before, answers = logprobs(worker, "acme/loaded"), threading.Event()
    monkeypatch.setattr(hub, "intercept", lambda _: not answers.wait(60))
    try:
        waiting = [worker.run(ASK | {"model": "acme/cold"}) for _ in range(31)]
        assert logprobs(worker, "acme/loaded") == before
        assert {worker.status(job_id)["status"] for job_id in waiting} == {"IN_PROGRESS"}
    finally:
        answers.set()
    assert {worker.wait(job_id)["status"] for job_id in waiting} == {"COMPLETED"}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": QUESTION, "max_tokens": 1}),
        ("/v1/messages", {"messages": QUESTION, "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}),
    ],
)
def test_every_route_that_takes_a_model_takes_an_adapter(worker, volume, route, body):
    name = route.replace("/", "_")
    write_adapter(volume / "shelf" / name)
    assert output_of(worker, {"route": route, "body": body | {"model": name}})["model"] == name


def prompt_of(worker, model):
    body = {"messages": QUESTION, "model": model}
    tokens = output_of(worker, {"route": "/tokenize", "body": body})["tokens"]
    assert output_of(worker, body | {"max_tokens": 1})["usage"]["input"] == len(tokens)
    return output_of(worker, {"route": "/detokenize", "body": {"tokens": tokens}})["prompt"]


def test_an_adapter_brings_its_own_chat_template_from_every_source(worker, volume, hub, tmp_path):
    asked = QUESTION[0]["content"]
    assert prompt_of(worker, "wide") == f"Q: {asked} A:"
    write_adapter(folder := volume / "shelf/styled")
    assert prompt_of(worker, "styled") == prompt_of(worker, None)
    (folder / "chat_template.jinja").write_text(PLAIN_TURNS.replace("Q:", "Ask:"))
    assert prompt_of(worker, "styled") == f"Ask: {asked} A:"
    (tmp_path / "chat_template.jinja").write_text(PLAIN_TURNS.replace("Q:", "Say:"))
    hub.publish("acme/styled", write_adapter(tmp_path))
    assert prompt_of(worker, "acme/styled") == f"Say: {asked} A:"


def test_an_adapters_broken_template_fails_only_its_own_chats(worker, volume):
    write_adapter(folder := volume / "shelf/garbled")
    (folder / "chat_template.jinja").write_text("{% if")
    error = error_of(worker.runsync({"messages": QUESTION, "model": "garbled"}))
    assert (error["code"], "garbled" in error["message"]) == ("chat_template_unusable", True)
    assert logprobs(worker, "garbled") != logprobs(worker)


def test_an_adapter_that_matches_no_module_is_refused_and_harms_no_one(worker, volume):
    before = logprobs(worker)
    write_adapter(volume / "shelf/astray", module="model.layers.0.attention.o_proj")
    error = error_of(worker.runsync(ASK | {"model": "astray"}))
    assert (error["code"], error["retryable"]) == ("adapter_unusable", False)
    assert "model.layers.0.attention.o_proj" in error["message"]
    assert logprobs(worker) == before


def test_an_adapter_as_the_model_and_others_on_demand_over_http(worker, volume, hub, tmp_path):
    """Its base has the weights of `worker`'s model."""
    base = write_small_model(tmp_path / "base")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/chat_template.jinja").write_text(PLAIN_TURNS)
    files = write_adapter(tmp_path / "own", 1, rank=64, base_model_name_or_path=base)
    hub.publish("acme/runs", {f"a/final/{name}": path for name, path in files.items()})
    write_adapter(volume / "shelf/both", 4)
    variables = {"MODEL_NAME": "acme/runs/a/final", "LORA_SOURCES": str(volume / "shelf")}
    variables |= {
        "HF_ENDPOINT": hub.url,
        "BASE_PATH": str(volume),
        "PORT": str(port := free_port()),
    }
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
    with Process([*COMMAND, "http"], **variables) as server, client:
        server.wait_log("ready in")
        wait_for(lambda: client.get("/ping").status_code == 200, START_TIMEOUT)
        assert [card["id"] for card in client.get("/v1/models").json()["data"]] == [
            "acme/runs/a/final"
        ]
        for ours, theirs in ((None, "wide"), ("both", "both")):
            [choice] = client.post("/v1/completions", json=ASK | {"model": ours}).json()["choices"]
            expected = json.loads(logprobs(worker, theirs))[0]
            assert choice["logprobs"]["top_logprobs"][0] == pytest.approx(expected, abs=1e-3)
        chat = {"messages": QUESTION, "max_tokens": 1}
        usage = client.post("/v1/chat/completions", json=chat).json()["usage"]
        assert (
            usage["prompt_tokens"] == output_of(worker, chat | {"model": "wide"})["usage"]["input"]
        )
        assert client.post("/v1/completions", json=ASK | {"model": "none"}).status_code == 404


def test_mistrals_tokenizer_serves_a_chat_without_mistrals_weights(tmp_path):
    folder = tmp_path / "model"
    write_small_model(
        folder, vocab_size=131072, model_type="mistral", architectures=["MistralForCausalLM"]
    )
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        (folder / name).unlink()
    shutil.copy(
        resources.files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json"
    )
    with Endpoint(MODEL_NAME=str(folder)) as mistral:
        reply = mistral.runsync({"messages": QUESTION, "max_tokens": 2}, START_TIMEOUT)
        assert reply["output"][0]["usage"]["output"] == 2, reply
