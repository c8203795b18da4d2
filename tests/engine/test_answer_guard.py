"""vLLM's real parsers behind the guard, driven as its chat route drives them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.tokenizers import write_tokenizer
from vllm_worker.engine.parsers.samples import Sample

pytestmark = pytest.mark.engine

TURN = "<|im_start|>user\nWhat does <think> mean?<|im_end|>\n<|im_start|>assistant\n"
OPEN, CLOSED = TURN + "<think>\n", TURN + "<think>\n\n</think>\n\n"
CALL = '<tool_call>\n{"name": "get_forecast", "arguments": {"days": 3}}\n</tool_call>'
THINKERS = ["qwen3", "deepseek_r1", "kimi_k2", "glm45", "nemotron_v3", "step3p5", "minimax_m2"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    from vllm.tokenizers import get_tokenizer

    marks = "<think> </think> <tool_call> </tool_call> <|python_tag|>"
    return get_tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), marks))


def readings(tokenizer, prompt, output, **names):
    """The one that the reply has both whole and streamed."""
    from vllm_worker.engine.parsers.candidates import parser_class
    from vllm_worker.engine.parsers.readings import read

    sample = Sample(prompt, output, "tools" in names, {})
    whole, streamed = read(parser_class(tokenizer, **names), tokenizer, sample)
    assert whole == streamed
    return whole.reasoning, whole.content, whole.calls


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize(
    ("prompt", "output", "reasoning", "content"),
    [
        (TURN, "Paris.", "", "Paris."),
        (TURN, "\n< 3", "", "< 3"),
        (CLOSED, "Paris.", "", "Paris."),
        (OPEN, "In France.\n</think>\n\nParis.", "In France.", "Paris."),
        (OPEN, "It is cut sh", "It is cut sh", ""),
        (OPEN + "It is in", " France.</think>Paris.", "France.", "Paris."),
    ],
)
def test_only_an_opened_thought_is_reasoning(tokenizer, name, prompt, output, reasoning, content):
    assert readings(tokenizer, prompt, output, reasoning=name) == (reasoning, content, [])


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1", "kimi_k2", "glm45"])
def test_a_thought_that_the_model_opens_is_reasoning(tokenizer, name):
    for output, content in [("\n<think>Hm.</think>Paris.", "Paris."), ("<think>Hm.", "")]:
        assert readings(tokenizer, TURN, output, reasoning=name) == ("Hm.", content, [])


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1"])
@pytest.mark.parametrize(("lead", "reasoning"), [("", ""), ("<think>Hm.</think>", "Hm.")])
def test_a_call_is_read_with_a_thought_and_without(tokenizer, name, lead, reasoning):
    reading = readings(tokenizer, TURN, lead + CALL, reasoning=name, tools="hermes")
    assert reading == (reasoning, "", [("get_forecast", {"days": 3})])


@pytest.mark.parametrize(
    ("name", "answer"),
    [("llama3_json", '{"city": "Oslo"}'), ("pythonic", "[1] Oslo"), ("hermes", "2 <")],
)
def test_a_streamed_answer_that_looks_like_a_call_arrives(tokenizer, name, answer):
    assert readings(tokenizer, TURN, answer, tools=name) == ("", answer, [])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a", " b", "\n", "<", "think", "{", "[", "é"]), max_size=6))
def test_any_plain_answer_comes_back(tokenizer, pieces):
    answer = "".join(pieces) + "."
    reading = readings(tokenizer, TURN, answer, reasoning="qwen3", tools="hermes")
    assert reading == ("", answer.strip(), [])


@pytest.mark.parametrize(
    ("prompt", "fields"), [(TURN, {}), (OPEN, {"response_format": {"type": "json_object"}})]
)
def test_a_request_that_wants_no_reasoning_gets_its_answer_at_once(tokenizer, prompt, fields):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    from vllm_worker.engine.parsers.candidates import parser_class

    request = ChatCompletionRequest(messages=[], include_reasoning=False, **fields)
    parser = parser_class(tokenizer, reasoning="qwen3")(tokenizer)
    tokens = tokenizer.encode("{}")
    delta = parser.parse_delta("{}", tokens, request, tokenizer.encode(prompt), finished=False)
    assert (delta.content, parser.count_reasoning_tokens(tokens)) == ("{}", 0)
