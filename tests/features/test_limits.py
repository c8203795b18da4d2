"""The limits that need an engine, each at its edge, and jobs that would harm the others."""

import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from testbed.harness import error_of, wait_for
from testbed.heavy_jobs import HELLO, ONE, SMALL, history, schema
from tests.faults.helpers import wait_for_idle_engine
from tests.features.support import output_of
from tests.jobs.test_limits import nested
from vllm_worker.codes import Code
from vllm_worker.jobs.routes import INFERENCE_ROUTES
from vllm_worker.vllm_facts.facts import load_facts

PROMPT = {"prompt": "a", **ONE}


def tokenize(size):
    return {"route": "/tokenize", "body": {"prompt": " " * size}}


def required(count):
    return {"route": "/v1/completions", "body": PROMPT | {"guided_json": {
        "$defs": {"unused": schema(count)["guided_json"]}, "enum": [1]}}}  # fmt: skip


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda n: PROMPT | {"stop": list(map(str, range(n)))}, 128),
        (lambda n: PROMPT | {"bad_words": [f"w{at}" for at in range(n)]}, 64),
        (lambda n: PROMPT | {"logprobs": n}, 20),
        (lambda n: PROMPT | {"guided_json": nested(n, {"type": "null"}, "items")}, 64),
        (required, 5000),
        (tokenize, 2_000_000),
    ],
    ids=["stop", "bad words", "logprobs", "depth", "properties", "characters"],
)
def test_the_engines_limits_at_their_edge(small_worker, make, most):
    assert small_worker.runsync(make(most))["status"] == "COMPLETED"
    error = error_of(small_worker.runsync(make(most + 1)))
    assert (error["code"], error["retryable"]) == ("limit_exceeded", False), error


@pytest.mark.parametrize(
    ("job", "code"),
    [
        ({"messages": [{"content": 5}] * 6000}, "invalid_request"),
        ({"route": "/v1/responses", "body": {"input": history(6000, 5)}}, "invalid_request"),
        ({"prompt": "word " * 10_000}, "context_too_long"),
        (schema(20_000), "limit_exceeded"),
        (PROMPT | {"guided_json": {"$ref": "#"}}, "invalid_request"),
        (PROMPT | {"guided_grammar": "root ::= root"}, "invalid_request"),
        (
            {"prompt": "a", "guided_grammar": 'root ::= "a" b\nb ::= b', "stream": True},
            "invalid_request",
        ),
        (
            PROMPT | {"guided_choice": [f"choice {at} of many" for at in range(400_000)]},
            "limit_exceeded",
        ),
    ],
    ids=range(8),
)
def test_a_permanent_fault_is_not_retryable_and_leaves_constraints_working(small_worker, job, code):
    error = error_of(small_worker.runsync(job))
    assert (error["code"], error["retryable"]) == (code, False), error
    after = small_worker.runsync({"prompt": "a", "guided_regex": "zebra7"})
    assert after["output"][0]["choices"][0]["text"] == "zebra7"


LONG = {"max_tokens": 900, "ignore_eos": True}


@pytest.mark.parametrize(
    "job",
    [
        {"prompt": ["a"] * 4096, **LONG},
        {"prompt": "a", "n": 256, **LONG},
        {"batch": ["a"] * 300, **LONG},
        {"prompt": ["a"] * 300, "apply_chat_template": True, **LONG},
    ],
    ids=["prompts", "n", "batch", "chats"],
)
def test_a_small_job_ends_while_one_of_many_sequences_fills_the_engine(small_worker, job):
    job_id = small_worker.run(job)
    wait_for(lambda: small_worker.worker_status()["load"]["waiting"] > 100, 120)
    assert small_worker.runsync(SMALL)["status"] == "COMPLETED"
    assert small_worker.cancel(job_id)["status"] == "CANCELLED"
    wait_for_idle_engine(small_worker)


@pytest.mark.parametrize(
    ("make", "most", "variable"),
    [
        (lambda n: {"prompt": [1] * n, "n": 2}, 500, "MAX_JOB_TOKENS"),
        (lambda n: {"prompt": [1] * n, "prompt_logprobs": 3}, 25, "MAX_JOB_LOGPROBS"),
    ],
)
def test_limits_that_the_owner_lowered_hold_at_their_edge(limited_worker, make, most, variable):
    assert limited_worker.runsync(make(most) | ONE)["status"] == "COMPLETED"
    assert variable in error_of(limited_worker.runsync(make(most + 1)))["message"]


def test_tokens_and_logprobs_are_counted_for_the_whole_job(limited_worker):
    worker = limited_worker

    def refusals(items, **shared):
        results = output_of(worker, {"batch": items, **ONE, **shared})["results"]
        return [result["error"]["message"] for result in results if "error" in result]

    [message] = refusals([[5] * 250] * 5)
    assert "MAX_JOB_TOKENS" in message
    assert len(refusals([{"prompt": [5] * 500, "n": 3}, *[[5] * 250] * 4])) == 1
    [message] = refusals([[5] * 10] * 6, prompt_logprobs=1)
    assert "MAX_JOB_LOGPROBS" in message
    [message] = refusals(["a"] * 21, logprobs=4)
    assert "MAX_JOB_LOGPROBS" in message

    # They are counted as they come, and not only when the sequence has ended.
    endless = {"prompt": "a", "logprobs": 4, **LONG}
    counted = re.search(r"has ([\d,]+) logprobs", error_of(worker.runsync(endless))["message"])
    assert int(counted[1].replace(",", "")) < 900 * 5

    chats = {"prompt": ["a"] * 21, "apply_chat_template": True, "logprobs": 4, **ONE}
    assert "MAX_JOB_LOGPROBS" in error_of(worker.runsync(chats))["message"]
    assert len(output_of(worker, chats | {"prompt": ["a"] * 20})["choices"]) == 20

    # What is held only while an item runs is no reason to refuse a long batch.
    assert not refusals([{"messages": HELLO, "guided_regex": f"a{at}"} for at in range(6)])
    # vLLM sends a beam's prompt again at each step, with logprobs that nobody asked for.
    assert not refusals([[5] * 30] * 6, use_beam_search=True, n=2, max_tokens=4)


def test_jobs_that_cannot_be_read_are_told_and_the_one_beside_them_runs(small_worker):
    deep, huge = '{"prompt": ' + "[" * 1500 + "]" * 1500 + "}", '{"seed": ' + "9" * 5000 + "}"
    *bad, good = map(small_worker.wait, small_worker.run_raw(deep, huge, None, json.dumps(SMALL)))
    assert good["status"] == "COMPLETED"
    codes = [error_of(reply)["code"] for reply in bad]
    assert codes == ["limit_exceeded", "invalid_request", "invalid_request"]
    assert 'no "input"' in error_of(small_worker.wait(small_worker.run_raw(None)[0]))["message"]


_FIELDS = sorted({name for fields in load_facts().request_fields.values() for name in fields})
_NAMES = st.sampled_from([*_FIELDS, "tokens", "query", "items", "role", "content", "type", "batch"])
_WORDS = st.sampled_from(["user", "text", "function", "json_schema", "auto", "image_url"])
_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 3)
    | st.integers(min_value=2**31)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5)
    | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_NAMES, inner, max_size=3),
    max_leaves=6,
)
_SOUND = {"messages": HELLO, "prompt": "a", "input": "a", "max_tokens": 1, "max_output_tokens": 1}
_ROUTES = [None, *sorted(INFERENCE_ROUTES), "/v1/models", "/v1/models/a", "/v1/responses/a"]


@settings(
    derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.sampled_from(_ROUTES), st.dictionaries(_NAMES, _VALUES, max_size=3), st.booleans())
def test_any_json_on_any_open_route_gets_a_reply_or_a_coded_error(
    small_worker, route, fields, sound
):
    body = (_SOUND if sound else {}) | fields
    job_id = small_worker.run(
        {"route": route, "body": body} if route else body, executionTimeout=60_000
    )
    reply = small_worker.wait(job_id)
    if reply["status"] != "COMPLETED":
        error = error_of(reply)
        assert error["code"] in set(Code) - {Code.INTERNAL_ERROR}, error
        assert not error["retryable"], error
