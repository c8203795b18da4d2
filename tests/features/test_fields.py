"""What a job asks for takes effect in real vLLM."""

import json

import pytest

from testbed.harness import MODEL, error_of, native_text
from tests.features.support import GREEDY, QUESTION, output_of, streamed

COUNT = {"prompt": "1, 2, 3,", "temperature": 0}
PROMPTS = ["Hi", "Name a colour.", "What is the capital of France?"]


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def test_other_names_for_the_limit_and_the_stops_are_obeyed(endpoint):
    assert output_of(endpoint, COUNT | {"max_new_tokens": 3})["usage"]["output"] == 3
    stopped = output_of(endpoint, COUNT | {"stop_sequences": [","]})
    assert (native_text([stopped]), "warnings" in stopped) == (" 4", False)
    job = {"route": "/v1/responses", "body": {"input": "Tell a story.", "max_new_tokens": 3}}
    assert output_of(endpoint, job | {"ignore_eos": True})["usage"]["output_tokens"] == 3


def test_a_system_prompt_reaches_the_model_in_every_shape(endpoint):
    asked = {"system_prompt": "Be brief.", **GREEDY}
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    expected = output_of(endpoint, {"messages": messages, **GREEDY})
    tokens = expected["usage"]["input"]
    plain = output_of(endpoint, {"prompt": QUESTION[0]["content"], **asked})
    assert (plain["choices"][0]["text"], plain["usage"]["input"]) == (text_of(expected), tokens)
    for route, content in [
        ("/v1/chat/completions", {"messages": QUESTION}),
        ("/v1/messages", {"messages": QUESTION}),
        ("/v1/responses", {"input": QUESTION}),
    ]:
        usage = output_of(endpoint, {"route": route, "body": content | asked})["usage"]
        assert usage.get("prompt_tokens", usage.get("input_tokens")) == tokens, route


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"json_schema": {"enum": ["zebra"]}}, '"zebra"'),
        ({"grammar": 'root ::= "zebra"'}, "zebra"),
        ({"regex": "zebra"}, "zebra"),
        ({"sampling_params": {"guided_regex": "zebra"}}, "zebra"),
    ],
)
def test_a_constraint_in_an_openai_body_is_enforced(endpoint, constraint, text):
    chat = endpoint.openai_client().chat.completions
    reply = chat.create(model=MODEL, messages=QUESTION, max_tokens=20, extra_body=constraint)
    assert reply.choices[0].message.content.strip() == text


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions/batch", {"messages": [QUESTION], "max_tokens": 1}),
        ("/v1/messages/count_tokens", {"messages": QUESTION}),
        ("/generative_scoring", {"query": "a", "items": ["b"], "label_token_ids": [5, 6]}),
        ("/tokenize", {"prompt": "a"}),
    ],
)
def test_the_base_model_never_answers_for_a_model_named_beside_the_body(endpoint, route, body):
    job = {"route": route, "body": body}
    assert "warnings" not in output_of(endpoint, job | {"model": MODEL})
    assert error_of(endpoint.runsync(job | {"model": "tuned"}))["code"] == "unknown_model"
    [result] = output_of(endpoint, {"batch": [job], "model": "tuned"})["results"]
    assert result["error"]["code"] == "unknown_model"


def test_an_items_own_limit_beats_the_shared_one(endpoint):
    chat = {"messages": QUESTION}
    items = [chat, chat | {"max_tokens": 2}, {"openai_input": chat | {"max_tokens": 3}}]
    output = output_of(endpoint, {"batch": items, "max_completion_tokens": 5, "ignore_eos": True})
    assert [one["output"]["usage"]["completion_tokens"] for one in output["results"]] == [5, 2, 3]


def test_a_streamed_tool_call_is_whole_in_the_result(endpoint):
    markup = '<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}</tool_call>'
    tool = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
    job = {"messages": QUESTION, "tools": [tool], "guided_choice": [markup], "stream": True}
    output = output_of(endpoint, job)
    [call] = output["choices"][0]["tool_calls"]
    assert (call["type"], call["function"]["name"], bool(call["id"])) == (
        "function",
        "weather",
        True,
    )
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}


def test_each_chat_of_a_list_gets_its_own_prompts_scores_and_tokens(endpoint):
    job = {"prompt": PROMPTS, "apply_chat_template": True, "max_tokens": 1}
    job["return_token_ids"] = True
    choices = output_of(endpoint, job | {"prompt_logprobs": 0})["choices"]
    ids = [choice["prompt_token_ids"] for choice in choices]
    assert len(ids[0]) < len(ids[1]) < len(ids[2])
    for choice, own in zip(choices, ids, strict=True):
        assert [int(*scores) for scores in choice["prompt_logprobs"][1:]] == own[1:]
    merged = output_of(endpoint, job | {"stream": True})["choices"]
    assert [choice["prompt_token_ids"] for choice in merged] == ids
    first = streamed(endpoint, job | {"prompt": PROMPTS[0], "stream": True})[0]
    assert first["choices"][0]["prompt_token_ids"] == ids[0]


def test_a_front_ends_many_stop_strings_and_own_fields_are_served(endpoint):
    stops = [*(f"\nSpeaker {number}:" for number in range(20)), ","]
    own = {"requestId": "r", "sessionId": "s", "post": 1, "master": True}
    output = output_of(endpoint, COUNT | own | {"stop": stops})
    assert (native_text([output]), len(output["warnings"])) == (" 4", 4)
    body = {"messages": QUESTION, "stop_sequences": [*stops, " "], **GREEDY}
    assert output_of(endpoint, {"route": "/v1/messages", "body": body})["stop_sequence"] == " "
    chunks = endpoint.openai_client().completions.create(
        model=MODEL, **COUNT, stop=stops, stream=True, extra_body=own
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 4"
