"""One worker on a model with no chat template, with n-gram speculation and a reasoning parser."""

import json
import re

import pytest

from testbed.harness import Endpoint, error_of, native_text
from tests.features.support import QUESTION, output_of, streamed

pytestmark = pytest.mark.engine

BASE_MODEL = "distilbert/distilgpt2"
REASONING = {
    "chat_template": "{{ messages[0].content }}",
    "guided_choice": ["<think>It is in Europe.</think>Paris"],
}


@pytest.fixture(scope="module")
def worker():
    with Endpoint(
        MODEL_NAME=BASE_MODEL,
        SPECULATIVE_METHOD="ngram",
        NUM_SPECULATIVE_TOKENS="3",
        NGRAM_PROMPT_LOOKUP_MAX="3",
        REASONING_PARSER="olmo3",  # it needs no special tokens
        STRUCTURED_OUTPUTS_CONFIG=json.dumps({"enable_in_reasoning": True}),
        TRUST_REQUEST_CHAT_TEMPLATE="true",
    ) as running:
        yield running.wait_ready()


@pytest.mark.parametrize("job", [{"messages": QUESTION}, {"openai_input": {"messages": QUESTION}}])
def test_a_chat_without_a_template_says_how_to_supply_one(worker, job):
    error = error_of(worker.runsync(job))
    assert error["code"] == "no_chat_template"
    assert "CUSTOM_CHAT_TEMPLATE" in error["hint"]


def test_speculation_is_used_and_keeps_text_and_usage_exact(worker):
    job = {"prompt": " one two three four" * 5, "temperature": 0, "max_tokens": 20}
    chunks = streamed(worker, job | {"stream": True})
    assert native_text(chunks) == native_text([output_of(worker, job)]) == job["prompt"]
    assert chunks[-1]["usage"] == {"input": 20, "output": 20}
    metrics = output_of(worker, {"route": "/metrics"})
    accepted = re.search(r"^vllm:spec_decode_num_accepted_tokens_total\S* (\S+)", metrics, re.M)
    assert float(accepted[1]) > 0


def test_reasoning_is_kept_apart_from_the_answer_whole_and_streamed(worker):
    create = worker.openai_client().chat.completions.create
    request = {"model": BASE_MODEL, "messages": QUESTION, "extra_body": REASONING}
    message = create(**request).choices[0].message
    assert (message.reasoning, message.content) == ("It is in Europe.", "Paris")
    deltas = [chunk.choices[0].delta for chunk in create(**request, stream=True)]
    assert "".join(getattr(delta, "reasoning", "") or "" for delta in deltas) == message.reasoning
    assert "".join(delta.content or "" for delta in deltas) == "Paris"
    (choice,) = output_of(worker, {"messages": QUESTION, "stream": True, **REASONING})["choices"]
    assert (choice["reasoning"], choice["tokens"]) == (message.reasoning, ["Paris"])


@pytest.mark.parametrize("template", ["{% if", "{{ raise_exception('No such role') }}"])
def test_a_broken_template_fails_only_its_own_job(worker, template):
    error = error_of(worker.runsync({"messages": QUESTION, "chat_template": template}))
    assert (error["code"], error["retryable"]) == ("invalid_request", False)
    assert output_of(worker, {"prompt": "Hello", "max_tokens": 1})["usage"]["output"] == 1
