import re

import pytest

from testbed.harness import MODEL, error_of, native_text
from tests.features.support import GREEDY, QUESTION, output_of

CHAT = {"messages": QUESTION, "max_tokens": 4}
PROMPT = {"prompt": "Hello", "max_tokens": 4}
PICTURE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]

BAD_JOBS = {
    "no input": ({}, "invalid_request", "prompt"),
    "wrong type": (PROMPT | {"temperature": []}, "invalid_request", "temperature"),
    "wrong type for vLLM": ({"openai_input": {"messages": 5}}, "invalid_request", "messages"),
    "no body": ({"openai_route": "/v1/chat/completions"}, "invalid_request", "messages"),
    "message without role": ({"messages": [{"content": "a"}]}, "invalid_request", "role"),
    "unknown content part": (
        {"messages": [{"role": "user", "content": [{"type": "x"}]}]},
        "invalid_request",
        "0.text: Field required",
    ),
    "out of range": (PROMPT | {"top_p": 7}, "invalid_request", "top_p"),
    "huge integer": (PROMPT | {"top_k": 10**30}, "invalid_request", "64 bits"),
    "token outside the vocabulary": ({"prompt": [10**9]}, "invalid_request", "vocabulary"),
    "bias outside the vocabulary": (PROMPT | {"logit_bias": {"999999": 1}}, "invalid_request", ""),
    "stop outside the vocabulary": (
        PROMPT | {"stop_token_ids": [10**9], "min_tokens": 2},
        "invalid_request",
        "",
    ),
    "lone surrogate": ({"prompt": "a\ud800"}, "invalid_request", "surrogate"),
    "long prompt": ({"prompt": "word " * 2000}, "context_too_long", "1024"),
    "long stream": ({"prompt": "word " * 2000, "stream": True}, "context_too_long", "1024"),
    "broken schema": (CHAT | {"guided_json": {"type": "nonsense"}}, "invalid_request", ""),
    "schema that is not JSON": (CHAT | {"guided_json": "{"}, "invalid_request", ""),
    "broken regex": (CHAT | {"guided_regex": "(", "stream": True}, "invalid_request", ""),
    "broken grammar": (CHAT | {"guided_grammar": "root ::= ("}, "invalid_request", ""),
    "empty choice": (CHAT | {"guided_choice": []}, "invalid_request", ""),
    "misspelt constraint": (CHAT | {"structured_outputs": {"regx": "a"}}, "invalid_request", ""),
    "format without schema": (
        CHAT | {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
        "invalid_request",
        "",
    ),
    "own template": (CHAT | {"chat_template": "{% if"}, "unsupported_field", "TRUST_REQUEST"),
    "picture for a text model": (
        {"messages": [{"role": "user", "content": PICTURE}]},
        "invalid_request",
        "multimodal",
    ),
    "unknown model": ({"openai_input": CHAT | {"model": "gpt-4"}}, "unknown_model", MODEL),
    "one long prompt of many": (
        {"prompt": ["a"] * 499 + ["word " * 2000]},
        "context_too_long",
        "Prompt 499",
    ),
    "one bad token among prompts": ({"prompt": [[1], [1], [10**9]]}, "invalid_request", "Prompt 2"),
    "one empty prompt of many": ({"prompt": ["a", ""]}, "invalid_request", "Prompt 1"),
    "one long chat of many": (
        {"prompt": ["a", "word " * 2000], "apply_chat_template": True, "max_tokens": 1},
        "context_too_long",
        "Prompt 1",
    ),
    "unknown model for Anthropic": (
        {"route": "/v1/messages", "body": CHAT | {"model": "claude"}},
        "unknown_model",
        MODEL,
    ),
    "unknown route": ({"route": "/v1/chat"}, "unknown_route", "/v1/chat/completions"),
    "closed route": ({"route": "/invocations", "body": CHAT}, "route_not_allowed", "ALLOWED"),
    "large n": (PROMPT | {"n": 10_000}, "limit_exceeded", "256"),
}


@pytest.mark.parametrize(("job", "code", "words"), BAD_JOBS.values(), ids=BAD_JOBS)
def test_a_bad_job_fails_with_a_plain_error(endpoint, job, code, words):
    error = error_of(endpoint.runsync(job))
    assert (error["code"], error["retryable"]) == (code, False), error
    assert 400 <= error["status"] < 500
    assert words in f"{error['message']} {error['hint']}"
    assert not re.search(r"Traceback|\{'|<class|\w+Error\(|\.py\b", error["message"])


def test_bad_jobs_do_not_disturb_a_job_that_runs_beside_them(endpoint):
    good = {"prompt": "Once upon a time", "stream": True, "temperature": 0, "max_tokens": 24}
    job_id = endpoint.run(good)
    endpoint.wait_streaming(job_id)
    bad = [endpoint.run(job) for job, _, _ in BAD_JOBS.values()]
    assert {endpoint.wait(one)["status"] for one in bad} == {"FAILED"}
    assert endpoint.wait(job_id)["output"] == [output_of(endpoint, good)]
    assert endpoint.worker.exit_code is None


def test_odd_but_valid_unicode_is_served(endpoint):
    prompt = "\x00\ufeff\u202e\u2028 a\u0301 \U0001f469\u200d\U0001f680 \uffff"
    output = output_of(endpoint, {"prompt": prompt, "sampling_params": GREEDY | {"echo": True}})
    assert native_text([output]).startswith(prompt)
