import copy
import json

import pytest

from tests.jobs.support import CHAT, HELLO, body_of, context, refusal
from vllm_worker.errors import WorkerError
from vllm_worker.jobs import parse_http, parse_job


@pytest.mark.parametrize(
    ("job", "method", "path"),
    [
        ({"openai_input": {"messages": HELLO}}, "POST", CHAT),
        ({"openai_route": "/v1/models"}, "GET", "/v1/models"),
        ({"openai_route": "/v1/models", "openai_input": {}}, "GET", "/v1/models"),
        ({"openai_route": "/v1/models", "openai_input": None}, "GET", "/v1/models"),
        ({"openai_route": "/v1/models", "openai_input": {"model": "x"}}, "GET", "/v1/models"),
        ({"route": "v1/models/", "method": "get"}, "GET", "/v1/models"),
        ({"route": "/v1/completions", "body": {"prompt": "a"}}, "POST", "/v1/completions"),
        ({"route": "/v1/responses/r_1/cancel"}, "POST", "/v1/responses/r_1/cancel"),
        ({"openai_route": "/v1/models", "route": "/metrics", "prompt": "a"}, "GET", "/v1/models"),
        ({"route": "/metrics", "prompt": "a"}, "GET", "/metrics"),
        ({"messages": HELLO, "prompt": "a"}, "POST", CHAT),
        ({"messages": [], "prompt": "a"}, "POST", "/v1/completions"),
        ({"prompt": HELLO}, "POST", CHAT),
        ({"messages": json.dumps(HELLO)}, "POST", CHAT),
        ({"messages": "a"}, "POST", "/v1/completions"),
        ({"prompt": [1, 2, 3]}, "POST", "/v1/completions"),
        ({"input": {"prompt": "a"}}, "POST", "/v1/completions"),
        ('{"prompt": "a"}', "POST", "/v1/completions"),
    ],
)
def test_the_first_matching_shape_decides_the_route(job, method, path):
    request = parse_job(job, context())
    assert (request.method, request.path) == (method, path)


def test_a_prompt_defaults_to_100_tokens_and_a_chat_to_no_limit():
    assert body_of({"prompt": "a"}) == {"prompt": "a", "max_tokens": 100, "model": "served"}
    assert body_of({"messages": HELLO}) == {"messages": HELLO, "model": "served"}
    assert body_of({"prompt": "Hello", "apply_chat_template": True}) == body_of({"messages": HELLO})


def test_old_batch_fields_and_nulls_change_nothing():
    old = {"max_batch_size": 5, "min_batch_size": 1, "batch_size_growth_factor": 3}
    job = {"prompt": "a", "use_openai_format": False, "sampling_params": None, "stream": None}
    assert body_of(job | old) == body_of({"prompt": "a"})


def test_misplaced_and_quoted_fields_are_honoured():
    sampling = {"stream": "True", "max_tokens": 5.0, "stop": "5", "seed": "0", "top_p": 1}
    body = body_of({"prompt": "a", "temperature": " 0.5", "sampling_params": json.dumps(sampling)})
    assert body["stream"] is True
    assert (body["temperature"], body["seed"], body["stop"], body["top_p"]) == (0.5, 0, "5", 1)
    assert json.dumps(body["max_tokens"]) == "5"


def test_a_field_beside_an_openai_body_is_moved_into_it():
    job = {"openai_input": {"messages": HELLO}, "seed": 3, "sampling_params": {"top_k": 2}}
    assert body_of(job) == {"messages": HELLO, "seed": 3, "top_k": 2, "model": "served"}


def test_sampling_params_spellings_become_the_routes_own():
    chat = body_of({"messages": HELLO, "sampling_params": {"logprobs": 3, "extra_args": {"a": 1}}})
    assert (chat["logprobs"], chat["top_logprobs"], chat["vllm_xargs"]) == (True, 3, {"a": 1})
    sampling = {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 9, "best_of": 1}
    prompt = body_of({"prompt": "a", "sampling_params": sampling})
    assert prompt == {"prompt": "a", "logprobs": 2, "max_tokens": 9, "model": "served"}


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"user_id": 7}, '"user_id" is ignored'),
        ({"max_length": 1}, 'use "max_tokens"'),
        ({"sampling_params": {"early_stopping": False}}, "early_stopping"),
        ({"sampling_params": {"best_of": 3}}, "best_of"),
        ({"sampling_params": {"output_kind": 1}}, "output_kind"),
        ({"add_generation_prompt": True}, "chat only"),
        ({"priority": "high"}, "another type"),
        ({"model": "gpt-4"}, "serves served"),
        ({"my whole prompt as a key": 1}, "A field is ignored"),
        ({"max_tokens": 5, "sampling_params": {"max_tokens": 100}}, 'the one in "sampling_params"'),
    ],
)
def test_what_worker_vllm_ignores_is_ignored_with_a_warning(extra, words):
    request = parse_job({"prompt": "a", **extra}, context())
    assert json.loads(request.body) == body_of({"prompt": "a"})
    [warning] = request.warnings
    assert words in warning


def test_with_adapters_an_unknown_model_is_left_for_the_engine_to_refuse():
    assert parse_job({"prompt": "a", "model": "x"}, context(has_adapters=True)).model == "x"


def test_the_job_is_left_as_it_came():
    job = {"openai_input": {"messages": HELLO, "guided_regex": "a", "structured_outputs": {}}}
    before = copy.deepcopy(job)
    parse_job(job, context())
    assert job == before


@pytest.mark.parametrize(
    ("job", "code", "words"),
    [
        ({"promt": "a"}, "unknown_field", '"prompt"'),
        ({"prompt": "a", "sampling_param": {}}, "unknown_field", '"sampling_params"'),
        ({"prompt": "a", "sampling_params": {"temprature": 1}}, "unknown_field", '"temperature"'),
        ({"openai_route": CHAT, "openai_inputs": {}}, "unknown_field", '"openai_input"'),
        ({"prompt": "a", "tools": [{}]}, "unsupported_field", "chat only"),
        ({"prompt": "a", "stpo": "."}, "unknown_field", '"stop"'),
        ({"prompt": "a", "maxToken": 1}, "unknown_field", '"max_tokens"'),
        ({"prompt": "a", "schema": {"type": "object"}}, "unknown_field", "constraint"),
        ({"prompt": "a", "guided_jsno": {}}, "unknown_field", '"guided_json"'),
        ({"prompt": "a", "seed": 1, "extra_body": {"seed": 2}}, "invalid_request", "twice"),
        ({"prompt": ["a", "b", 5]}, "invalid_request", "Prompt 2"),
        ({"prompt": [[1], ["b"]]}, "invalid_request", "Prompt 1"),
        ({"prompt": ["a", [1]], "apply_chat_template": True}, "invalid_request", "Prompt 1"),
        ({"route": "/v1/responses", "body": {"background": True}}, "unsupported_field", "/run"),
        ({"prompt": "a", "temperature": "warm"}, "invalid_request", "number"),
        ({"prompt": "a", "max_tokens": True}, "invalid_request", "integer"),
        ({"prompt": "a", "temperature": "1e999"}, "invalid_request", "Infinity"),
        ({"prompt": "a", "temperature": float("inf")}, "invalid_request", "Infinity"),
        ({"prompt": "a", "sampling_params": [1]}, "invalid_request", "object"),
        ({"prompt": 5}, "invalid_request", "neither text"),
        ({"prompt": "\ud83d"}, "invalid_request", "surrogate"),
        ({"prompt": ""}, "invalid_request", "no prompt"),
        ({}, "invalid_request", "no prompt"),
        (None, "invalid_request", "no prompt"),
        ([1], "invalid_request", "object"),
        ({"prompt": "a", "n": 0}, "invalid_request", "above 0"),
        ({"prompt": "a", "n": 257}, "limit_exceeded", "256"),
        ({"openai_input": {"messages": HELLO, "n": "9999"}}, "limit_exceeded", "256"),
        ({"prompt": ["a"] * 100, "n": 100}, "limit_exceeded", "4,096"),
        ({"route": "/v1/chat/completion"}, "unknown_route", f"Did you mean {CHAT}?"),
        ({"route": "/v1/responses/../../sleep"}, "unknown_route", "/v1/models"),
        ({"route": "/v1/responses/%2e%2e"}, "unknown_route", "/v1/models"),
        ({"route": "/v1/models?a=b\r\nX: y"}, "invalid_request", "query"),
        ({"route": "/sleep"}, "route_not_allowed", "ALLOWED_ROUTES"),
        ({"route": CHAT, "method": "DELETE"}, "method_not_allowed", "POST"),
    ],
)
def test_a_bad_job_is_refused_with_its_cause_and_fix(job, code, words):
    error = refusal(job)
    assert error.code == code
    assert words in f"{error.message} {error.hint}"


def test_size_and_nesting_are_limited_above_real_use():
    schema: dict = {"type": "string"}
    for _ in range(40):
        schema = {"type": "object", "properties": {"a": schema}}
    assert body_of({"prompt": "a" * 10_000_000, "guided_json": schema})["structured_outputs"]
    for _ in range(5000):
        schema = {"items": schema}
    assert refusal({"prompt": "a", "guided_json": schema}).code == "limit_exceeded"
    assert refusal({"prompt": "a" * 32_000_000}).code == "limit_exceeded"


def test_closed_routes_are_listed_and_reached_only_once_the_owner_opens_them():
    assert "/sleep" not in refusal({"route": "/none"}).hint
    assert "/sleep" in refusal({"route": "/none"}, allowed_routes=("/sl*",)).hint
    request = parse_job({"route": "/sleep?level=1"}, context(allowed_routes=("/sl*",)))
    assert (request.method, request.query, request.body) == ("POST", "level=1", b"{}")


def test_the_route_for_the_log_holds_nothing_of_the_callers():
    request = parse_job({"route": "/v1/responses/secret?key=secret"}, context())
    assert request.route == "/v1/responses/{response_id}"


def test_http_calls_get_the_same_translations_and_usage_for_the_log_alone():
    sent = {"messages": HELLO, "stream": True}
    body = json.dumps(sent | {"guided_regex": "a"}).encode()
    request = parse_http("POST", CHAT, "", body, context())
    expected = sent | {"structured_outputs": {"regex": "a"}, "model": "served"}
    assert json.loads(request.body) == expected | {"stream_options": {"include_usage": True}}
    assert request.hide_usage


def test_an_upload_passes_untouched():
    form = b"--edge\r\n\xff\xfe"
    assert parse_http("POST", "/v1/audio/transcriptions", "", form, context()).body == form


@pytest.mark.parametrize(
    ("path", "body", "code"),
    [
        ("/sleep", b"", "route_not_allowed"),
        (CHAT, b"{", "invalid_request"),
        (CHAT, b"\xff", "invalid_request"),
        (CHAT, b'{"n": 100000}', "limit_exceeded"),
        pytest.param(CHAT, b"[" * 100_000, "limit_exceeded", id="deep"),
    ],
)
def test_http_calls_meet_the_same_limits(path, body, code):
    with pytest.raises(WorkerError) as caught:
        parse_http("POST", path, "", body, context())
    assert caught.value.code == code
