import contextlib
import itertools
import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.jobs.support import (
    DONE,
    HELLO,
    NATIVE_STREAM,
    OPENAI_STREAM,
    ROUTES,
    chunk,
    context,
    drain,
    objects,
    presenter_for,
    streaming,
    totals,
)
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs import Aggregate, parse_http, parse_job

quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.too_slow],
)

# Random keys alone would never get past the first check.
NAMES = (
    *("prompt", "messages", "sampling_params", "stream", "apply_chat_template", "input", "n"),
    *("openai_route", "openai_input", "route", "body", "method", "model", "extra_body", "type"),
    *("guided_json", "guided_choice", "guided_decoding", "structured_outputs", "response_format"),
    *("logprobs", "top_logprobs", "best_of", "max_tokens", "stream_options", "schema", "stop"),
    *("system_prompt", "system", "role", "content", "stop_sequences", "maxNewTokens", "do_sample"),
    *("json_schema", "grammar", "tools", "user", "seed", "prompt_logprobs"),
)
any_text = st.text(st.characters(codec=None, exclude_categories=()), max_size=8)
words = st.sampled_from([*ROUTES, "true", "1", "1e999", "null", "{}", "[{}]", "GET", "\ud800"])
keys = st.sampled_from(NAMES) | any_text
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
fields = st.dictionaries(st.sampled_from(NAMES), values, max_size=3)
jobs = st.one_of(
    values,
    fields.map(lambda more: {"prompt": "a"} | more),
    fields.map(lambda more: {"messages": HELLO, "sampling_params": more}),
    st.builds(lambda route, body: {"route": route, "body": body}, words, fields),
    st.builds(
        lambda route, more: more | {"route": route, "body": {"messages": HELLO}}, words, fields
    ),
)


@settings(quick, max_examples=1000)
@given(jobs)
def test_any_json_gives_a_sound_request_or_a_refusal(job):
    before = repr(job)
    try:
        request = parse_job(job, context())
    except WorkerError as error:
        assert error.blame is Blame.REQUEST
        assert error.message and error.hint
        assert len(str(error).encode()) < 3000
    else:
        assert request.method in ROUTES[request.route]
        assert request.route != "/sleep"
        assert request.method == "GET" or isinstance(json.loads(request.body), dict)
    assert repr(job) == before


@quick
@given(words, st.binary(max_size=20) | fields.map(lambda body: json.dumps(body).encode()))
def test_any_http_body_gives_a_request_or_a_refusal(path, body):
    with contextlib.suppress(WorkerError):
        assert parse_http("POST", path, "", body, context()).route != "/sleep"


# Generated text may spell anything that the stream path looks for.
tricky = st.sampled_from(
    ["\n\n", "data: [DONE]\n\n", 'data: {"error"', "event: error\n", '"finish_reason":"abort"']
)
deltas = st.lists(st.tuples(st.integers(0, 1), st.text(max_size=4) | tricky), max_size=8)
cuts = st.lists(st.floats(0, 1), max_size=12)


def reply_of(deltas, with_counts):
    events, counts = [], [0, 0]
    for index, text in deltas:
        counts[index] += 1
        events.append(chunk(text, index=index, count=counts[index] if with_counts else None))
    events += [chunk("", index=index, finish_reason="stop") for index in (0, 1)]
    return b"".join(events), totals(len(deltas))


def split(reply, cuts):
    places = [0, *sorted(int(cut * len(reply)) for cut in cuts), len(reply)]
    return [reply[start:stop] for start, stop in itertools.pairwise(places)]


def texts_of(deltas):
    return ["".join(text for index, text in deltas if index == choice) for choice in (0, 1)]


def aggregated(outputs):
    result = Aggregate()
    for output in outputs:
        result.add(output)
    (merged,) = result.outputs()
    return merged


@quick
@given(deltas, cuts)
def test_any_split_of_a_native_stream_keeps_text_and_usage(deltas, cuts):
    reply = b"".join(reply_of(deltas, with_counts=True)) + DONE
    outputs, error = drain(streaming(NATIVE_STREAM | {"n": 2}), split(reply, cuts))
    assert error is None
    counts = [output["usage"]["output"] for output in outputs]
    assert counts == sorted(counts)
    assert aggregated(outputs) == {
        "choices": [{"tokens": [text], "finish_reason": "stop"} for text in texts_of(deltas)],
        "usage": {"input": 7, "output": len(deltas)},
    }


@quick
@given(deltas, cuts)
def test_any_split_of_an_openai_stream_gives_whole_events(deltas, cuts):
    events, usage = reply_of(deltas, with_counts=False)
    outputs, error = drain(streaming(OPENAI_STREAM), split(events + usage + DONE, cuts))
    assert error is None
    assert "".join(outputs).encode() == events + DONE
    assert all(output.startswith("data: ") and output.endswith("\n\n") for output in outputs)
    choices = [data["choices"][0] for data in objects(aggregated(outputs))]
    merged = [(choice["index"], choice["delta"]["content"]) for choice in choices]
    assert texts_of(merged) == texts_of(deltas)


@quick
@given(deltas, st.floats(0, 1, exclude_max=True), st.sampled_from([NATIVE_STREAM, OPENAI_STREAM]))
def test_a_stream_cut_anywhere_fails(deltas, share, job):
    reply = b"".join(reply_of(deltas, with_counts=True)) + DONE
    _, error = drain(streaming(job | {"n": 2}), [reply[: int(share * (len(reply) - 1))]])
    assert error.code == "reply_cut_short"


@quick
@given(st.integers(400, 599), st.binary(max_size=20) | values.map(lambda v: json.dumps(v).encode()))
def test_any_error_reply_becomes_an_error_of_ours(status, body):
    presenter = presenter_for({"prompt": "a"})
    presenter.start(status, "application/json")
    outputs, error = drain(presenter, [body])
    assert outputs == []
    assert json.loads(error.to_json())["message"]
