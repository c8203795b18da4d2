"""HTTP mode's own part, with a script in vLLM's place."""

import json
import logging

import httpx
import pytest

from testbed.scripted_engine import scripted_worker, word_by_word
from vllm_worker.modes.http_app import HttpApp

pytestmark = pytest.mark.anyio

TEXT = b'data: {"choices":[{"index":0,"text":"a"}]}\n\n'


@pytest.fixture
def post(caplog):
    caplog.set_level(logging.INFO, "vllm_worker")

    async def post(app, body, **options):
        transport = httpx.ASGITransport(HttpApp(scripted_worker(app=app)))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            reply = await client.post("/v1/completions", json={"prompt": "Hi", **body}, **options)
        return reply, json.loads(caplog.messages[-1].removeprefix("job "))

    return post


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (b"", "reply_cut_short"),
        (b'data: {"error":{"message":"It broke","code":500}}\n\ndata: [DONE]\n\n', "engine_error"),
    ],
)
async def test_a_broken_stream_ends_in_an_error_and_is_logged_as_one(post, ending, code):
    async def app(scope, receive, send):
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": TEXT + ending})

    reply, line = await post(app, {"stream": True})
    assert reply.content.startswith(TEXT)
    assert json.loads(reply.content.removeprefix(TEXT + b"data: "))["error"]["code"] == code
    assert line["outcome"] == code


@pytest.mark.parametrize("stream", [False, True])
async def test_the_log_line_has_the_token_counts(post, stream):
    _, line = await post(word_by_word, {"max_tokens": 3, "stream": stream})
    assert (line["input_tokens"], line["output_tokens"], line["outcome"]) == (5, 3, "completed")


async def test_headers_pass_in_both_directions_and_vllms_own_error_stands(post):
    async def app(scope, receive, send):
        headers = [(b"x-seen", dict(scope["headers"])[b"traceparent"])]
        await send({"type": "http.response.start", "status": 422, "headers": headers})
        await send({"type": "http.response.body", "body": b"as it is"})

    reply, line = await post(app, {}, headers={"traceparent": "00-abc"})
    assert (reply.status_code, reply.headers["x-seen"], reply.text) == (422, "00-abc", "as it is")
    assert line["outcome"] == "http_422"
