"""What a job asks for takes effect or is refused: in each place, on each route, and over HTTP."""

import json

import pytest

from tests.jobs.support import CHAT, HELLO, body_of, context, refusal
from vllm_worker.errors import WorkerError
from vllm_worker.jobs import parse_http, parse_job
from vllm_worker.jobs.batch import read_batch
from vllm_worker.jobs.routes import INFERENCE_ROUTES

COMPLETIONS, RESPONSES, MESSAGES = "/v1/completions", "/v1/responses", "/v1/messages"
AUDIO = "/v1/audio/transcriptions"
CONTENT = {
    CHAT: {"messages": HELLO},
    f"{CHAT}/batch": {"messages": [HELLO]},
    COMPLETIONS: {"prompt": "a"},
    RESPONSES: {"input": "a"},
    MESSAGES: {"messages": HELLO},
    AUDIO: {"file": "AAAA"},
    "/tokenize": {"messages": HELLO},
    "/v1/embeddings": {"input": "a"},
}
SCHEMA = {"type": "object"}
BRIEF = {"role": "system", "content": "Be brief."}


def item_of(job):
    return read_batch(job, context(), stream=None).input_of(0)


def readers(route, fields):
    """One for each way in which `fields` can reach the route."""
    content = CONTENT.get(route, {})
    bare = {"route": route, "body": content}
    nests = [fields, {"sampling_params": fields}, {"extra_body": fields}]
    bodies = [content | nest for nest in nests]
    jobs = [{"openai_route": route, "openai_input": body} for body in bodies]
    jobs += [bare | nest for nest in nests]
    jobs += [item_of({"batch": [bare], **nest}) for nest in nests]
    if route == CHAT:
        jobs += bodies
        jobs += [item_of({"batch": [content], **nest}) for nest in nests]
    sent = [json.dumps(body).encode() for body in bodies]
    return [lambda job=job: parse_job(job, context()) for job in jobs] + [
        lambda body=body: parse_http("POST", route, "", body, context()) for body in sent
    ]


@pytest.mark.parametrize(
    ("route", "asked", "sent"),
    [
        (CHAT, {"max_new_tokens": 3}, {"max_tokens": 3}),
        (CHAT, {"maxTokens": 3, "topP": 0.5}, {"max_tokens": 3, "top_p": 0.5}),
        (CHAT, {"max_new_tokens": 3, "max_tokens": 3}, {"max_tokens": 3}),
        (COMPLETIONS, {"max_completion_tokens": 3}, {"max_tokens": 3}),
        (RESPONSES, {"max_tokens": 3}, {"max_output_tokens": 3}),
        (MESSAGES, {"max_new_tokens": 3}, {"max_tokens": 3}),
        (AUDIO, {"max_tokens": 3}, {"max_completion_tokens": 3}),
        (CHAT, {"stop_sequences": ["a"]}, {"stop": ["a"]}),
        (CHAT, {"stop": "a", "stopping_strings": ["b", "a"]}, {"stop": ["a", "b"]}),
        (MESSAGES, {"stop": "a"}, {"stop_sequences": ["a"]}),
        (CHAT, {"do_sample": False}, {"temperature": 0}),
        (COMPLETIONS, {"repeat_penalty": 1.5}, {"repetition_penalty": 1.5}),
        (f"{CHAT}/batch", {"min_new_tokens": 2}, {"min_tokens": 2}),
        (CHAT, {"system_prompt": "Be brief."}, {"messages": [BRIEF, *HELLO]}),
        (CHAT, {"system": "Be brief."}, {"messages": [BRIEF, *HELLO]}),
        (CHAT, {"system_prompt": ""}, {}),
        (f"{CHAT}/batch", {"systemPrompt": "Be brief."}, {"messages": [[BRIEF, *HELLO]]}),
        ("/tokenize", {"system_prompt": "Be brief."}, {"messages": [BRIEF, *HELLO]}),
        (RESPONSES, {"system_prompt": "Be brief."}, {"instructions": "Be brief."}),
        (MESSAGES, {"system_prompt": "A.", "system": "B."}, {"system": "A.\n\nB."}),
        (CHAT, {"json_schema": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}),
        (
            CHAT,
            {"json_schema": {"name": "a", "schema": SCHEMA}},
            {"structured_outputs": {"json": SCHEMA}},
        ),
        (CHAT, {"guided_regex": "a"}, {"structured_outputs": {"regex": "a"}}),
        (COMPLETIONS, {"regex": "a"}, {"structured_outputs": {"regex": "a"}}),
        (RESPONSES, {"grammar": "g"}, {"structured_outputs": {"grammar": "g"}}),
        (CHAT, {"json_schema": {}, "grammar": "", "regex": None}, {}),
    ],
)
def test_a_field_takes_effect_wherever_it_is_given(route, asked, sent):
    for read in readers(route, asked):
        request = read()
        assert json.loads(request.body) == CONTENT[route] | {"model": "served"} | sent
        assert request.warnings == ()


@pytest.mark.parametrize(
    ("route", "asked", "code"),
    [
        (COMPLETIONS, {"system_prompt": "Be brief."}, "unsupported_field"),
        (COMPLETIONS, {"tools": [{"type": "function"}]}, "unsupported_field"),
        (MESSAGES, {"seed": 0}, "unsupported_field"),
        (MESSAGES, {"n": 2}, "unsupported_field"),
        (MESSAGES, {"regex": "a"}, "unsupported_field"),
        (RESPONSES, {"bad_words": ["a"]}, "unsupported_field"),
        (AUDIO, {"stop_sequences": ["a"]}, "unsupported_field"),
        (CHAT, {"functions": [{"name": "a"}]}, "unknown_field"),
        (CHAT, {"regex": "a", "json_schema": SCHEMA}, "invalid_request"),
        (CHAT, {"system_prompt": ["a"]}, "invalid_request"),
        (CHAT, {"tempreture": 0}, "unknown_field"),
        (CHAT, {"max_new_token": 1}, "unknown_field"),
        ("/v1/embeddings", {"dimension": 8}, "unknown_field"),
    ],
)
def test_a_field_that_cannot_take_effect_is_refused_wherever_it_is_given(route, asked, code):
    for read in readers(route, asked):
        with pytest.raises(WorkerError) as caught:
            read()
        assert caught.value.code == code


@pytest.mark.parametrize(
    "name",
    [
        *("requestId", "sessionId", "userId", "post", "master", "spot", "speed", "mode", "users"),
        *("streak", "upstream", "top_a", "prompt_id", "temperature_last", "max_tokens_second"),
        *("repetition_penalty_range", "message", "metadata", "store", "thinking", "reasoning"),
    ],
)
def test_a_field_of_the_callers_own_is_no_typo_and_gets_a_warning(name):
    for read in readers(CHAT, {name: "x"}):
        [warning] = read().warnings
        assert warning.startswith(f'"{name}" is ignored')


@pytest.mark.parametrize("route", sorted(INFERENCE_ROUTES))
def test_a_model_is_never_lost_on_any_route(route):
    assert {read().model for read in readers(route, {"model": "served"})} == {"served"}
    own = context(has_adapters=True)
    bare = {"route": route, "body": {"model": ""}}
    for job in (bare | {"model": "tuned"}, item_of({"batch": [bare], "model": "tuned"})):
        assert parse_job(job, own).model == "tuned"


def test_vllm_is_asked_for_the_fields_of_every_route_that_it_has():
    assert INFERENCE_ROUTES - context().facts.request_fields.keys() <= {"/cohere/v2/chat"}
    job = {"route": "/v1/rerank", "body": {"query": "a", "documents": ["b"]}, "top_n": "1"}
    assert body_of(job)["top_n"] == 1


def test_a_route_that_the_owner_opened_gets_what_is_beside_its_body():
    job = {"route": "/sleep", "body": {"a": 1}, "model": "tuned"}
    request = parse_job(job, context(allowed_routes=("/sleep",)))
    assert json.loads(request.body) == {"a": 1, "model": "tuned"}


def test_a_front_end_that_sends_each_setting_under_every_name_is_served():
    real = {"prompt": "a", "max_tokens": 9, "stop": list("abcde"), "repetition_penalty": 1.1}
    again = {"max_new_tokens": 9, "n_predict": 9, "num_predict": -1, "rep_pen": 1.1}
    again |= {"stopping_strings": list("abcde"), "grammar_string": "", "json_schema": {}}
    other = {"typical_p": 1, "top_a": 0, "rep_pen_range": 0, "sampler_seed": 1, "min_length": 0}
    other |= {"add_bos_token": True, "ban_eos_token": False, "include_reasoning": True}
    other |= {"tools": [], "tool_choice": "auto", "do_sample": True, "best_of": 1}
    for job in (real | again | other, {"route": COMPLETIONS, "body": real | again | other}):
        assert body_of(job).items() >= real.items()
    assert body_of({"route": MESSAGES, "body": {"n": 1, "frequency_penalty": 0.0, "seed": -1}})


def test_a_null_limit_in_a_body_still_means_no_limit():
    assert body_of({"route": COMPLETIONS, "body": {"max_tokens": None}})["max_tokens"] is None


def test_the_body_wins_over_what_is_beside_it_under_any_name_and_says_so():
    job = {"openai_input": {"messages": HELLO, "max_tokens": 2}, "max_completion_tokens": 9}
    request = parse_job(job, context())
    assert json.loads(request.body) == {"messages": HELLO, "max_tokens": 2, "model": "served"}
    assert "given twice" in request.warnings[0]


@pytest.mark.parametrize(
    ("shared", "own"),
    [
        ({"max_completion_tokens": 9}, {"max_tokens": 2}),
        ({"max_tokens": 9}, {"max_new_tokens": 2}),
        ({"extra_body": {"seed": 9}}, {"seed": 2}),
        ({"sampling_params": {"stop": "a"}}, {"stop_sequences": ["b"]}),
        ({"response_format": {"type": "json_object"}}, {"regex": "a"}),
        ({"system_prompt": "A."}, {"system": "B."}),
    ],
)
def test_an_items_own_field_beats_a_shared_one_under_any_name(shared, own):
    for nest in (own, {"sampling_params": own}, {"extra_body": own}):
        chat = {"messages": HELLO, **nest}
        for item in (chat, {"openai_input": chat}, {"route": CHAT, "body": json.dumps(chat)}):
            request = parse_job(item_of({"batch": [item], **shared}), context())
            assert (json.loads(request.body), request.warnings) == (body_of(item), ())


@pytest.mark.parametrize(
    ("content", "joined"),
    [
        ("Be kind.", "Be brief.\n\nBe kind."),
        ("Be brief.", "Be brief."),
        (
            [{"type": "text", "text": "a"}],
            [{"type": "text", "text": t} for t in ("Be brief.", "a")],
        ),
    ],
)
def test_a_system_prompt_joins_the_chats_own_system_message(content, joined):
    job = {"messages": [BRIEF | {"content": content}, *HELLO], "system_prompt": "Be brief."}
    assert body_of(job)["messages"] == [BRIEF | {"content": joined}, *HELLO]


def test_a_system_prompt_makes_a_chat_of_a_plain_prompt_unless_that_is_ruled_out():
    job = {"prompt": "Hello", "system_prompt": "Be brief."}
    assert body_of(job) == {"messages": [BRIEF, *HELLO], "max_tokens": 100, "model": "served"}
    chats = parse_job(job | {"prompt": ["Hello"] * 2}, context()).chats
    assert [json.loads(chat) for chat in chats] == [body_of(job)] * 2
    assert refusal(job | {"apply_chat_template": False}).code == "unsupported_field"
    assert refusal(job | {"prompt": [1, 2]}).code == "unsupported_field"


def test_a_system_prompt_counts_once_for_each_chat_that_gets_it():
    long = {"system_prompt": "a" * 1_000_000}
    assert refusal({"prompt": ["a"] * 33, **long}).code == "limit_exceeded"
    many = {"route": f"{CHAT}/batch", "body": {"messages": [HELLO] * 33}}
    assert refusal(many | long).code == "limit_exceeded"


def test_a_stream_is_refused_the_scores_of_its_prompt():
    job = {"messages": HELLO, "stream": True, "prompt_logprobs": 0}
    assert "prompt_logprobs" in refusal(job).message
    assert "prompt_logprobs" in refusal({"openai_input": job}).message
    assert parse_job(job, context(), stream=False).body
