"""What clients rely on beyond one reply: old habits, lists, batches, stored responses, the log."""

import json

import openai
import pytest

from testbed.harness import MODEL, error_of, native_text
from tests.faults.helpers import log_line
from tests.features.support import GREEDY, QUESTION, output_of, streamed

PROMPTS = ["Name a colour.", "What is the capital of France?", "Count to three."]


def test_a_job_that_worker_vllm_serves_is_served_with_warnings(endpoint):
    plain = {"prompt": "Hello", "sampling_params": GREEDY}
    loose = {"user_id": 7, "max_tokens": 2, "model": "gpt-4"}
    loose["sampling_params"] = GREEDY | {"best_of": 3, "early_stopping": False}
    client = endpoint.runpod_client()
    [output] = client.run_sync(plain | loose, timeout=120)
    assert native_text([output]) == native_text([output_of(endpoint, plain)])
    assert len(output["warnings"]) == 5
    job = client.run(plain | loose | {"stream": True})
    assert next(iter(job.stream()))["warnings"] == output["warnings"]
    assert job.output(timeout=120)[0]["warnings"] == output["warnings"]
    logged = {"requestId": job.job_id, "message": output["warnings"][1], "level": "WARN"}
    assert json.dumps(logged) in endpoint.log


def test_a_chat_that_asks_for_more_than_the_context_gets_what_fits(small_worker):
    messages = [{"role": "user", "content": "word " * 980}]
    output = output_of(small_worker, {"messages": messages, "max_tokens": 4096, "ignore_eos": True})
    assert output["usage"]["total_tokens"] == 1024


def test_a_list_of_prompts_becomes_a_list_of_chats(endpoint):
    job = {"apply_chat_template": True, "sampling_params": GREEDY}
    alone = [output_of(endpoint, job | {"prompt": prompt}) for prompt in PROMPTS]
    texts = [native_text([output]) for output in alone]
    whole = output_of(endpoint, job | {"prompt": PROMPTS})
    assert [choice["tokens"][0] for choice in whole["choices"]] == texts
    assert whole["usage"]["input"] == sum(output["usage"]["input"] for output in alone)
    chunks = streamed(endpoint, job | {"prompt": PROMPTS, "stream": True})
    joined = ["".join(t for c in chunks for t in c["choices"][i]["tokens"]) for i in range(3)]
    assert joined == texts
    assert chunks[-1]["usage"] == {name: whole["usage"][name] for name in ("input", "output")}


@pytest.mark.parametrize("stream", [False, True])
def test_each_item_of_a_batch_succeeds_or_fails_alone_and_in_order(endpoint, stream):
    items = [
        "The capital of France is",
        "word " * 2000,
        {"messages": QUESTION, "max_tokens": 2},
        {"prompt": "a", "temprature": 1},
        {"route": "/tokenize", "body": {"prompt": "a b"}},
    ]
    output = output_of(endpoint, {"batch": items, "sampling_params": GREEDY, "stream": stream})
    first, long, chat, typo, tokens = results = output["results"]
    assert [result["index"] for result in results] == [0, 1, 2, 3, 4]
    assert native_text([first["output"]]).startswith(" Paris")
    assert (long["error"]["code"], typo["error"]["code"]) == ("context_too_long", "unknown_field")
    assert (chat["output"]["usage"]["output"], tokens["output"]["count"]) == (2, 2)
    assert (output["failed"], output["usage"]["output"]) == (2, 10)


def test_an_error_carries_vllms_status_and_the_gateway_keeps_its_own(endpoint):
    with pytest.raises(openai.APIStatusError) as caught:
        endpoint.openai_client().chat.completions.create(model="gpt-4", messages=QUESTION)
    assert (caught.value.status_code, caught.value.body["status"]) == (500, 404)


def test_the_log_has_the_first_token_of_a_job_that_is_not_streamed(small_worker):
    reply = small_worker.runsync({"prompt": "Hello", "max_tokens": 60, "ignore_eos": True})
    line = log_line(small_worker, reply["id"])
    assert 0 < line["first_token_ms"] < line["total_ms"] * 0.8


def test_a_response_can_be_retrieved_and_continued(endpoint):
    client = endpoint.openai_client()
    request = {"model": MODEL, "temperature": 0, "max_output_tokens": 16}
    first = client.responses.create(**request, input="My name is Ada.")
    assert client.responses.retrieve(first.id).output_text == first.output_text
    second = client.responses.create(**request, input="Who am I?", previous_response_id=first.id)
    assert second.usage.input_tokens > first.usage.total_tokens
    unkept = client.responses.create(**request, input="Hello", store=False)
    with pytest.raises(openai.APIError, match="only its own latest responses"):
        client.responses.retrieve(unkept.id)


def test_a_model_is_retrieved_by_its_name(endpoint):
    assert endpoint.openai_client().models.retrieve(MODEL).id == MODEL
    error = error_of(endpoint.runsync({"route": "/v1/models/gpt-4"}))
    assert (error["code"], error["status"]) == ("unknown_model", 404)
