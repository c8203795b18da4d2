"""One worker on the real model, whose tokenizer and template were saved carelessly."""

import pytest

from testbed.harness import Endpoint, error_of, native_text
from testbed.tokenizers import PREAMBLE, write_careless_model
from tests.features.support import QUESTION, output_of, streamed

pytestmark = pytest.mark.engine

ASKED = QUESTION[0]["content"]
PROMPT = f"{PREAMBLE}<|im_start|>user\n{ASKED}<|im_end|>\n<|im_start|>assistant\n"
ANSWER = "The capital of France is Paris."
LONG = {"temperature": 0, "max_tokens": 40}
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = write_careless_model(tmp_path_factory.mktemp("careless"))
    with Endpoint(MODEL_NAME=folder, TOOL_CALL_PARSER="hermes") as running:
        yield running.wait_ready()


def posted(worker, route, **body):
    return output_of(worker, {"route": route, "body": body})


@pytest.mark.parametrize("role", ["user", "User", "human"])
def test_the_prompt_keeps_its_spaces_its_question_and_opens_the_models_turn(worker, role):
    tokens = posted(worker, "/tokenize", messages=[{"role": role, "content": ASKED}])["tokens"]
    assert posted(worker, "/detokenize", tokens=tokens)["prompt"] == PROMPT


def test_the_reply_is_the_answer_alone_on_every_route(worker):
    [choice] = posted(worker, "/v1/chat/completions", messages=QUESTION, **LONG)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (ANSWER, "stop")
    reply = posted(worker, "/v1/messages", messages=QUESTION, **LONG)
    assert (reply["content"][0]["text"], reply["stop_reason"]) == (ANSWER, "end_turn")
    reply = posted(worker, "/v1/responses", input=ASKED, temperature=0, max_output_tokens=40)
    assert reply["output"][0]["content"][0]["text"] == ANSWER
    for job in ({"prompt": ASKED, "apply_chat_template": True}, {"prompt": PROMPT}):
        assert native_text(streamed(worker, job | LONG | {"stream": True})) == ANSWER
    chosen = output_of(worker, {"messages": QUESTION, "guided_choice": ["It is Paris"], **LONG})
    assert native_text([chosen]) == "It is Paris"


def test_ignore_eos_still_goes_past_the_end_of_the_turn(worker):
    job = {"messages": QUESTION, "ignore_eos": True, "temperature": 0, "max_tokens": 12}
    assert output_of(worker, job)["usage"]["output"] == 12


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_that_the_template_would_skip_is_refused(worker, stream):
    chat = [{"role": "narrator", "content": "It rains."}, *QUESTION]
    error = error_of(worker.runsync({"messages": chat, "stream": stream}))
    assert (error["code"], '"narrator"' in error["message"]) == ("invalid_request", True)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": QUESTION, "tools": TOOLS}),
        ("/v1/chat/completions", {"messages": QUESTION, "tools": TOOLS, "tool_choice": "required"}),
        ("/tokenize", {"messages": QUESTION, "tools": TOOLS}),
        ("/v1/responses", {"input": ASKED, "tools": [{"type": "function", **FUNCTION}]}),
        (
            "/v1/messages",
            {
                "messages": QUESTION,
                "max_tokens": 9,
                "tools": [{"name": "weather", "input_schema": FUNCTION["parameters"]}],
            },
        ),
    ],
)
def test_tools_that_the_model_would_not_see_are_refused_whatever_the_parser(worker, route, body):
    error = error_of(worker.runsync({"route": route, "body": body}))
    assert error["code"] == "unsupported_field"
    assert "chat template never lists" in error["message"]


def test_tools_that_may_not_be_called_and_a_strict_forced_call_are_served(worker):
    job = {"messages": QUESTION, "tools": TOOLS, "tool_choice": "none", **LONG}
    assert native_text([output_of(worker, job)]) == ANSWER
    city = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    strict = {
        "name": "weather",
        "strict": True,
        "parameters": city | {"additionalProperties": False},
    }
    job |= {"tools": [{"type": "function", "function": strict}], "max_tokens": 70}
    job["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    [choice] = posted(worker, "/v1/chat/completions", **job)["choices"]
    assert "Paris" in choice["message"]["tool_calls"][0]["function"]["arguments"]


def test_a_token_with_no_embedding_fails_its_job_and_not_the_engine(worker):
    error = error_of(worker.runsync({"prompt": "Hello <|late|>"}))
    assert (error["code"], "<|late|>" in error["message"]) == ("tokenizer_unusable", True)
    assert output_of(worker, {"prompt": "Hello", "max_tokens": 1})["usage"]["output"] == 1
