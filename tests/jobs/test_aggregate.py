import copy

import pytest

from tests.jobs.support import (
    DONE,
    NATIVE_STREAM,
    OPENAI_STREAM,
    chunk,
    compact,
    drain,
    event,
    objects,
    streaming,
    totals,
)
from vllm_worker.errors import WorkerError
from vllm_worker.jobs import Aggregate, size_limits


def aggregate(outputs):
    before = copy.deepcopy(outputs)
    result = Aggregate()
    for output in outputs:
        result.add(output)
    assert result.outputs() == result.outputs()
    assert outputs == before
    return result.outputs()


@pytest.mark.parametrize(
    "outputs", [[], [{"id": "1", "choices": [{"text": "a"}], "usage": {}}], ["# HELP a\n\na{} 1\n"]]
)
def test_a_whole_reply_is_left_as_it_is(outputs):
    assert aggregate(outputs) == outputs


def test_a_native_stream_becomes_one_output_with_each_choices_text():
    events = [chunk("a", count=1), chunk("x", index=1, count=1, finish_reason="stop")]
    events += [chunk("b", count=2, finish_reason="length"), totals(3), DONE]
    outputs, _ = drain(streaming(NATIVE_STREAM | {"n": 2}), events)
    choices = [
        {"tokens": ["ab"], "finish_reason": "length"},
        {"tokens": ["x"], "finish_reason": "stop"},
    ]
    assert aggregate(outputs) == [{"choices": choices, "usage": {"input": 7, "output": 3}}]


def test_a_long_sse_stream_costs_little_more_than_its_text():
    last = chunk("", finish_reason="stop") + DONE
    outputs = [chunk("ab").decode() * 100] * 1000 + [last.decode()]
    assert aggregate(outputs) == [(chunk("ab" * 100_000) + last).decode()]


def test_events_with_more_than_text_are_not_merged():
    events = chunk("a", logprobs={"content": [{"token": "a"}]}).decode() * 2
    assert aggregate([events]) == [events]


def test_objects_are_merged_like_sse():
    outputs, _ = drain(streaming(OPENAI_STREAM, raw_openai_output=False), [chunk("a"), chunk("b")])
    assert aggregate(outputs) == [objects(chunk("ab").decode())]


def test_anthropic_and_responses_deltas_are_merged():
    def anthropic(text):
        delta = {"type": "text_delta", "text": text}
        name = "content_block_delta"
        return event({"type": name, "index": 0, "delta": delta}, name).decode()

    def responses(text):
        name = "response.output_text.delta"
        return event({"type": name, "item_id": "m", "delta": text, "logprobs": []}, name).decode()

    for delta in (anthropic, responses):
        assert aggregate([delta("a"), delta("b")]) == [delta("ab")]


@pytest.mark.parametrize(
    "output",
    [
        {"choices": [{"tokens": ['"é' * 50_000], "finish_reason": None}], "usage": {}},
        chunk('"é' * 50_000).decode(),
        chunk("a", logprobs={"content": ["é" * 100_000]}).decode(),
        {"id": "1", "data": "é" * 100_000},
    ],
    ids=["tokens", "sse", "logprobs", "whole"],
)
def test_a_result_fails_at_the_limit_and_not_long_before(output):
    result, kept = Aggregate(), 0
    with pytest.raises(WorkerError) as caught:
        for kept in range(1000):  # noqa: B007
            result.add(output)
    assert caught.value.code == "result_too_large"
    size = len(compact(aggregate([output] * kept)))
    assert 0.95 * size_limits.MAX_RESULT_BYTES < size <= size_limits.MAX_RESULT_BYTES


def test_a_native_streams_result_has_each_tool_call_whole():
    def opening(index, name):
        return {"index": index, "id": name, "type": "function", "function": {"name": name}}

    fragments = [opening(0, "first"), opening(1, "second")]
    for letter in '{"a": 1}':
        fragments += [{"index": index, "function": {"arguments": letter}} for index in (0, 1)]
    events = [chunk("", delta={"tool_calls": [fragment]}) for fragment in fragments]
    outputs, _ = drain(streaming(NATIVE_STREAM), events)
    assert aggregate(outputs)[0]["choices"][0]["tool_calls"] == [
        opening(index, name) | {"function": {"name": name, "arguments": '{"a": 1}'}}
        for index, name in enumerate(["first", "second"])
    ]
