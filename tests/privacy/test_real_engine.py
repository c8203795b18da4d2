"""On real vLLM: a job's text stays out of the log, and a bug of ours is called one."""

import json

import pytest

from testbed.harness import error_of
from testbed.real_models import small_model

MARK = "zebra"
CHAT = {"messages": [{"role": "user", "content": MARK}], "max_tokens": 4}


@pytest.fixture
def worker(small_worker):
    """It runs buggy_handler.py."""
    return small_worker


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["TypeError", "KeyError", "ValueError"])
@pytest.mark.parametrize(
    "route", ["/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"]
)
def test_a_bug_of_ours_before_the_engine_is_an_internal_error(worker, route, kind, stream):
    text = f"{MARK} {kind}"
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 2}
    body = {"/v1/completions": {"prompt": text}, "/v1/responses": {"input": text}}.get(route, body)
    before = worker.log.count("in buggy")
    reply = worker.runsync({"openai_route": route, "openai_input": body | {"stream": stream}})
    error = error_of(reply)
    assert (error["code"], error["status"]) == ("internal_error", 500)
    assert worker.log.count("in buggy") > before
    assert MARK not in worker.log


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": f"({MARK}"},
        {"regex": f"{MARK}(?<=a)b"},
        {"regex": f"{MARK}^a$b"},
        {"grammar": f"root ::= {MARK}"},
        {"json": {"type": MARK}},
        {"json": {"$ref": f"https://{MARK}.invalid/a"}},
        {"json": {"type": "string", "format": MARK}},
        {"json": {"type": "object", "properties": {MARK: {"not": {MARK: 1}}}}},
    ],
)
def test_a_constraint_good_or_bad_stays_out_of_the_log(worker, constraint, stream):
    body = CHAT | {"structured_outputs": constraint, "stream": stream, "request_id": MARK}
    reply = worker.runsync({"openai_route": "/v1/chat/completions", "openai_input": body})
    assert reply["status"] == "COMPLETED" or error_of(reply)["code"] == "invalid_request"
    assert [line for line in worker.log.splitlines() if MARK in line] == []


@pytest.mark.parametrize("route", ["/worker/status", "/v1/models", "/v1/models/public", "/metrics"])
def test_no_route_that_describes_the_worker_says_where_its_model_is(worker, route):
    said = json.dumps(worker.runsync({"route": route})["output"])
    assert "public" in said
    assert not any(place in said for place in (str(small_model()), "/views/"))
