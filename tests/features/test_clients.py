"""The official OpenAI and Anthropic clients, unmodified, on the shared worker."""

import json

import openai
import pydantic
import pytest

from testbed.harness import MODEL
from tests.features.support import GREEDY, QUESTION, chat_text, output_of, streamed

CHAT = {"model": MODEL, "messages": QUESTION, **GREEDY}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
PARIS = {"city": "Paris"}


@pytest.fixture
def client(endpoint):
    return endpoint.openai_client()


def test_models_lists_the_name_that_was_typed(client):
    assert [model.id for model in client.models.list()] == [MODEL]


def test_chat_is_the_same_whole_and_streamed(client):
    whole = client.chat.completions.create(**CHAT)
    assert "Paris" in whole.choices[0].message.content
    chunks = list(client.chat.completions.create(**CHAT, stream=True))
    assert chat_text(chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    options = {"include_usage": True}
    *_, last = client.chat.completions.create(**CHAT, stream=True, stream_options=options)
    assert last.usage.total_tokens == whole.usage.total_tokens


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_are_the_same_whole_and_streamed(client):
    request = {"model": MODEL, "prompt": "The capital of France is", **GREEDY}
    text = client.completions.create(**request).choices[0].text
    assert "Paris" in text
    chunks = client.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text


def test_responses_are_the_same_whole_and_streamed(client):
    request = {"model": MODEL, "input": QUESTION, "temperature": 0, "max_output_tokens": 16}
    text = client.responses.create(**request).output_text
    assert "Paris" in text
    events = list(client.responses.create(**request, stream=True))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == text
    assert events[-1].response.output_text == text


def test_anthropic_messages_are_the_same_whole_and_streamed(endpoint):
    import anthropic  # which takes seconds

    client = anthropic.Anthropic(base_url=f"{endpoint.url}/openai", api_key="local", max_retries=0)
    request = {"model": MODEL, "messages": QUESTION}
    greedy = {"max_tokens": 8, "extra_body": {"temperature": 0}}
    whole = client.messages.create(**request, **greedy)
    assert "Paris" in whole.content[0].text
    with client.messages.stream(**request, **greedy) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        assert stream.get_final_message().usage.output_tokens == whole.usage.output_tokens
    assert client.messages.count_tokens(**request).input_tokens > len(
        QUESTION[0]["content"].split()
    )


def test_tokens_turn_back_into_their_text(endpoint):
    tokens = output_of(endpoint, {"route": "/tokenize", "body": {"prompt": "Héllo ☕"}})["tokens"]
    job = {"openai_route": "/detokenize", "openai_input": {"tokens": tokens}}
    assert output_of(endpoint, job)["prompt"] == "Héllo ☕"


def test_read_only_routes_answer_as_jobs(endpoint):
    assert "vllm:num_requests_running" in output_of(endpoint, {"route": "/metrics"})
    assert output_of(endpoint, {"route": "/health"}) == {"status": "ok"}


def test_every_choice_has_its_logprobs_whole_and_streamed(client):
    request = CHAT | {"n": 2, "temperature": 1, "seed": 1, "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**request)
    assert len(whole.choices) == 2
    parts = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    for choice in whole.choices:
        own = [part.logprobs for part in parts if part.index == choice.index and part.logprobs]
        entries = [entry for logprobs in own for entry in logprobs.content]
        assert [e.token for e in entries] == [e.token for e in choice.logprobs.content]
        assert {len(entry.top_logprobs) for entry in entries} == {3}


@pytest.mark.parametrize("choice", ["named", "auto"])
def test_a_tool_call_arrives_whole_and_streamed(client, choice):
    request = CHAT | {"tools": TOOLS, "max_tokens": 60}
    if choice == "named":
        request["tools"] = [{"type": "function", "function": WEATHER | {"strict": True}}]
        request["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    else:
        request["extra_body"] = {"guided_choice": [tool_markup()]}
    (call,) = client.chat.completions.create(**request).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", PARIS)
    chunks = client.chat.completions.create(**request, stream=True)
    parts = [part.function for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    assert parts[0].name == "weather"
    assert json.loads("".join(part.arguments or "" for part in parts)) == PARIS


def test_a_native_stream_carries_a_tool_call(endpoint):
    job = {"messages": QUESTION, "tools": TOOLS, "guided_choice": [tool_markup()], "stream": True}
    choices = [chunk["choices"][0] for chunk in streamed(endpoint, job)]
    parts = [part["function"] for choice in choices for part in choice.get("tool_calls", ())]
    assert json.loads("".join(part.get("arguments") or "" for part in parts)) == PARIS
    assert choices[-1]["finish_reason"] == "tool_calls"


def tool_markup():
    return f"<tool_call>{json.dumps({'name': 'weather', 'arguments': PARIS})}</tool_call>"


def test_a_pydantic_response_format_is_enforced(client):
    class Answer(pydantic.BaseModel):
        in_europe: bool

    reply = client.chat.completions.parse(**CHAT | {"max_tokens": 40}, response_format=Answer)
    assert isinstance(reply.choices[0].message.parsed, Answer)


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ({"structured_outputs": {"regex": "zebra7"}}, "zebra7"),
        ({"guided_regex": "zebra7", "guided_decoding_backend": "outlines"}, "zebra7"),
        ({"guided_choice": ["zebra7"]}, "zebra7"),
        ({"guided_grammar": 'root ::= "zebra7"'}, "zebra7"),
        ({"guided_decoding": {"regex": "zebra7"}}, "zebra7"),
        ({"guided_json": {"enum": ["zebra7"]}}, '"zebra7"'),
        ({"response_format": {"type": "json_object", "schema": {"enum": [77]}}}, "77"),
    ],
)
def test_every_spelling_of_a_constraint_is_enforced(client, constraint, expected):
    whole = client.chat.completions.create(**CHAT, extra_body=constraint)
    assert whole.choices[0].message.content == expected
    chunks = client.chat.completions.create(**CHAT, extra_body=constraint, stream=True)
    assert chat_text(chunks) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_raises_on_a_failed_job(client, stream):
    with pytest.raises(openai.APIError, match="gpt-4") as caught:
        list(client.chat.completions.create(**CHAT | {"model": "gpt-4"}, stream=stream))
    assert caught.value.code == "unknown_model"
