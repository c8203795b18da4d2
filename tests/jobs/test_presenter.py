import json

import pytest

from tests.jobs.support import (
    DONE,
    HELLO,
    NATIVE_STREAM,
    OPENAI_STREAM,
    chunk,
    compact,
    drain,
    event,
    objects,
    presenter_for,
    streaming,
    totals,
)
from vllm_worker.jobs import size_limits

ENGINE_DEAD = event({"error": {"message": "EngineCore encountered an issue.", "code": 500}})


def whole(job, reply, status=200, content_type="application/json", **changes):
    presenter = presenter_for(job, **changes)
    presenter.start(status, content_type)
    return drain(presenter, [reply if isinstance(reply, bytes) else compact(reply)])


def test_only_a_native_whole_reply_gains_the_old_keys():
    message = {"message": {"content": "Hi"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    reply = {"id": "1", "choices": [message], "usage": usage}
    assert whole({"openai_input": {"messages": HELLO}}, reply) == ([reply], None)
    both = {"choices": [message | {"tokens": ["Hi"]}], "usage": usage | {"input": 7, "output": 2}}
    assert whole({"messages": HELLO}, reply) == ([reply | both], None)


def test_replies_that_are_not_json_become_outputs_or_a_clear_error():
    assert whole({"route": "/metrics"}, b"a 1\n", content_type="text/plain") == (["a 1\n"], None)
    assert whole({"route": "/health"}, b"", content_type="") == ([{"status": "ok"}], None)
    embed = {"route": "/v1/embeddings", "body": {"input": "a"}}
    assert "base64" in whole(embed, b"\xff", content_type="application/octet-stream")[1].hint


@pytest.mark.parametrize(
    "reply", [b"", b'{"choices": [', {"choices": [{"finish_reason": "abort"}]}]
)
def test_a_cut_whole_reply_is_never_a_success(reply):
    outputs, error = whole({"prompt": "a"}, reply)
    assert (outputs, error.code) == ([], "reply_cut_short")


def test_a_whole_reply_over_the_result_limit_fails():
    assert (
        whole({"prompt": "a"}, b" " * (size_limits.MAX_RESULT_BYTES + 1))[1].code
        == "result_too_large"
    )


def test_a_validation_error_loses_its_python_repr_and_the_input():
    fault = {"type": "list_type", "loc": "body.stop", "msg": "Should be a list", "input": "private"}
    _, error = whole({"prompt": "a"}, {"error": {"message": f"1 error:\n  {fault}"}}, 400)
    assert (error.code, error.message) == ("invalid_request", "stop: Should be a list")


def test_an_unknown_model_lists_the_real_ones():
    reply = {"error": {"message": "The model `x` does not exist."}}
    _, error = whole({"prompt": "a"}, reply, 404, other_models=("adapter",))
    assert error.code == "unknown_model"
    assert "served, adapter" in error.hint


def test_the_first_token_goes_at_once_and_later_ones_are_merged():
    presenter = streaming(NATIVE_STREAM)
    presenter.feed(chunk("", count=0))
    assert presenter.take() == []
    presenter.feed(chunk("A", count=1))
    first = {"choices": [{"tokens": ["A"], "finish_reason": None}]}
    assert presenter.take() == [first | {"usage": {"input": 7, "output": 1}}]
    rest = [chunk("B", count=3) + chunk("C", count=4, finish_reason="stop"), totals(4), DONE]
    last = {"choices": [{"tokens": ["B", "C"], "finish_reason": "stop"}]}
    assert drain(presenter, rest) == ([last | {"usage": {"input": 7, "output": 4}}], None)


def test_usage_counts_each_prompt_once_and_every_choice():
    presenter = streaming({"prompt": ["a", "b"], "n": 2, "stream": True})
    presenter.feed(b"".join(chunk("x", index=index, count=2) for index in (0, 1, 3)))
    (output,) = presenter.take()
    assert [choice["tokens"] for choice in output["choices"]] == [["x"], ["x"], [], ["x"]]
    assert output["usage"] == {"input": 14, "output": 6}


def test_a_native_stream_drops_no_reasoning_tool_call_or_logprob():
    presenter = streaming(NATIVE_STREAM)
    for text in "ab":
        delta = {"reasoning": text, "tool_calls": [{"index": "ab".index(text)}]}
        presenter.feed(chunk("", delta=delta, logprobs={"content": [{"token": text}]}))
    (choice,) = presenter.take()[0]["choices"]
    assert (choice["reasoning"], len(choice["tool_calls"])) == ("ab", 2)
    assert choice["logprobs"] == {"content": [{"token": "a"}, {"token": "b"}]}


def test_usage_reaches_the_log_always_and_the_caller_only_on_request():
    events = [chunk("A", finish_reason="stop"), totals(1), DONE]
    unasked = streaming(OPENAI_STREAM)
    assert "".join(drain(unasked, events)[0]).encode() == events[0] + DONE
    assert unasked.usage == (7, 1)
    asked = streaming({"openai_input": NATIVE_STREAM | {"stream_options": {"include_usage": True}}})
    assert "".join(drain(asked, events)[0]).encode() == b"".join(events)


def test_the_two_format_settings_each_change_their_own_kind_of_job():
    events = [chunk("A", finish_reason="stop") + DONE]
    settings = {"native_stream_format": "sse", "raw_openai_output": False}
    assert drain(streaming(NATIVE_STREAM, **settings), events)[0] == [events[0].decode()]
    assert drain(streaming(OPENAI_STREAM, **settings), events)[0] == [objects(events[0].decode())]


@pytest.mark.parametrize("job", [NATIVE_STREAM, OPENAI_STREAM])
@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (ENGINE_DEAD + DONE, "engine_error"),
        (chunk("", finish_reason="abort") + DONE, "reply_cut_short"),
        (b"", "reply_cut_short"),
        (b'data: {"id', "reply_cut_short"),
    ],
)
def test_a_broken_stream_hands_out_its_text_and_then_fails(job, ending, code):
    presenter = streaming(job)
    outputs, error = drain(presenter, [chunk("kept", count=1) + ending])
    assert "kept" in json.dumps(outputs)
    assert "DONE" not in json.dumps(outputs)
    assert (error.code, error.to_dict()["retryable"]) == (code, True)
    told = presenter.error_output(error)
    if job is NATIVE_STREAM:
        assert told["choices"] == [{"tokens": [], "finish_reason": "error"}]
        assert told["failure"] == error.to_dict()
        assert "error" not in told
    else:
        assert objects(told)[0]["error"]["code"] == code


@pytest.mark.parametrize(
    ("route", "last"), [("/v1/messages", "message_stop"), ("/v1/responses", "response.completed")]
)
def test_named_event_streams_end_and_fail_in_their_own_way(route, last):
    job = {"route": route, "body": {"stream": True}}
    assert drain(streaming(job), [event({"type": last}, last)])[1] is None
    assert drain(streaming(job), [event({"type": "ping"}, "ping")])[1].code == "reply_cut_short"
    presenter = streaming(job)
    _, error = drain(presenter, [event({"type": "error", "error": {"message": "Gone"}}, "error")])
    assert error.message == "Gone"
    assert presenter.error_output(error).startswith("event: error\ndata: ")


@pytest.mark.parametrize("job", [NATIVE_STREAM, OPENAI_STREAM])
def test_a_backlog_leaves_in_chunks_under_the_limit(job):
    outputs, error = drain(streaming(job), [chunk("é" * 500, count=1) * 3000 + DONE])
    assert error is None
    assert max(len(json.dumps({"output": output})) for output in outputs) < 1_000_000
    assert json.dumps(outputs, ensure_ascii=False).count("é") == 500 * 3000


def test_one_event_over_the_limit_is_sliced_as_text_and_refused_as_an_object():
    events = chunk("😀" * 300_000) + DONE
    outputs, _ = drain(streaming(OPENAI_STREAM), [events])
    assert "".join(outputs).encode() == events
    assert max(len(json.dumps({"output": output})) for output in outputs) < 1_000_000
    assert drain(streaming(NATIVE_STREAM), [events])[1].code == "result_too_large"


def test_a_stream_nobody_takes_stops_growing_and_fails():
    presenter = streaming(OPENAI_STREAM)
    for _ in range(400):
        presenter.feed(chunk("a" * 100_000))
    assert presenter.overflowed
    outputs, error = drain(presenter, [DONE])
    assert 0 < sum(map(len, outputs)) <= size_limits.MAX_BACKLOG_BYTES
    assert error.code == "stream_backlog"
