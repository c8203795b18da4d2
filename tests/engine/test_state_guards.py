"""The guards of shared state that need no engine."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.jobs.support import CHAT, HELLO, body_of, context, refusal
from vllm_worker.engine.call import current_call
from vllm_worker.engine.front.request_ids import SentRequests
from vllm_worker.errors import WorkerError
from vllm_worker.jobs import parse_http, parse_job


def new_call(path="/v1/audio/transcriptions"):
    return mock.Mock(request=SimpleNamespace(path=path))


async def within(call, work):
    current_call.set(call)
    return await work


@pytest.mark.parametrize("name", ["kv_transfer_params", "ec_transfer_params"])
def test_transfer_parameters_are_refused_in_every_shape(name):
    given = {name: {"remote_block_ids": [1]}}
    for fields in (given, {"vllm_xargs": {name: ""}}, {"extra_args": given}, {"extra_body": given}):
        body = {"messages": HELLO, **fields}
        jobs = [body, {"route": CHAT, "body": {"messages": HELLO}, **fields}]
        jobs += [
            {"route": route, "body": body} for route in (CHAT, f"{CHAT}/batch", "/v1/messages")
        ]
        assert {refusal(job).code for job in jobs} == {"unsupported_field"}
        with pytest.raises(WorkerError, match=name):
            parse_http("POST", CHAT, "", json.dumps(body).encode(), context())
    routed = parse_job({"prompt": "a", **given}, context(allows_transfers=True))
    assert json.loads(routed.body)[name] == given[name]
    assert body_of({"prompt": "a", name: None, "vllm_xargs": {"a": 1}})["vllm_xargs"] == {"a": 1}


def test_a_request_aborts_only_its_own(monkeypatch):
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.input_processor import InputProcessor

    from vllm_worker.engine.front.engine_client import GuardedEngine

    abort = mock.AsyncMock()
    monkeypatch.setattr(AsyncLLM, "abort", abort)
    processor = SimpleNamespace(assign_request_id=InputProcessor.assign_request_id)
    llm = GuardedEngine.__new__(GuardedEngine)
    llm.sent_requests = SentRequests(processor)

    async def send():
        request = SimpleNamespace(request_id="same", external_req_id=None)
        processor.assign_request_id(request)
        return request.request_id

    alice, bob = new_call(), new_call()
    _, bobs = (asyncio.run(within(call, send())) for call in (alice, bob))
    for call, aborted in (
        (bob, mock.call([bobs], internal=True)),
        (new_call(), mock.call([], internal=True)),
        (new_call("/abort_requests"), mock.call("same", internal=False)),
    ):
        asyncio.run(within(call, llm.abort("same")))
        assert abort.call_args == aborted


def test_a_replaced_adapter_does_not_get_the_pictures_of_the_old_one():
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.input_processor import InputProcessor

    from vllm_worker.engine.adapters import EngineAdapters

    processor = InputProcessor.__new__(InputProcessor)
    processor.lora_config = SimpleNamespace(enable_tower_connector_lora=True)
    EngineAdapters(mock.Mock(input_processor=processor), mock.Mock())
    versions = [LoRARequest("a", number, "folder") for number in (1, 1, 2)]
    old, again, new = (processor._get_mm_identifier("picture", each) for each in versions)
    assert old == again != new


class _SignedUrls(BaseHTTPRequestHandler):
    """/signed sets a cookie and leads on to the file, which says what cookie came."""

    def do_GET(self):
        self.send_response(302 if self.path == "/signed" else 200)
        self.send_header("Set-Cookie", "user=alice")
        self.send_header("Location", "/file")
        self.end_headers()
        self.wfile.write(self.headers.get("Cookie", "none").encode())

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_cookie_ends_with_its_fetch(monkeypatch, is_guarded):
    from vllm import connections

    from vllm_worker.engine.front.cookies import keep_cookies_apart
    from vllm_worker.engine.patches import media_guard

    connection = connections.HTTPConnection()
    monkeypatch.setattr(connections, "global_http_connection", connection)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(media_guard, "is_public", lambda address: True)
    if is_guarded:
        media_guard.install_media_guard()
    shared_client = connection.get_async_client
    keep_cookies_apart()

    async def fetch(urls):
        async with await shared_client():
            return [await connection.async_get_bytes(url, timeout=5) for url in urls]

    with ThreadingHTTPServer(("127.0.0.1", 0), _SignedUrls) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        urls = [f"http://localhost:{server.server_port}/{path}" for path in ("signed", "file")]
        fetched = [connection.get_bytes(url, timeout=5) for url in urls], asyncio.run(fetch(urls))
        server.shutdown()
    assert fetched == ([b"user=alice", b"none"],) * 2
