import json
import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from testbed.harness import MODEL, START_TIMEOUT, wait_for
from testbed.real_models import linked_model
from tests.support import COMMAND, Process, free_port

HTTP = (sys.executable, "-m", "vllm_worker", "http")
KEY = "a-key-for-this-test"
ENDLESS = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": True}


def client_of(port, **options):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60, **options)


def test_a_broken_model_is_reported_on_every_route(tmp_path):
    port = free_port()
    model = linked_model(tmp_path / "model", without=["model.safetensors"])
    with Process(HTTP, MODEL_NAME=model, PORT=str(port)) as server, client_of(port) as client:
        server.wait_log("model_incomplete")
        wait_for(lambda: client.get("/ping").status_code == 503)
        reply = client.post("/v1/completions", json={"prompt": "Hi"})
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "model_incomplete")
        server.popen.terminate()
        assert server.wait(10) == 0
        assert server.survivors() == []


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Process(HTTP, PORT=str(port)) as server:
            assert server.wait() == 1
            assert f"Cannot listen on 127.0.0.1:{port}" in server.stderr


@pytest.fixture(scope="class")
def port():
    return free_port()


@pytest.fixture(scope="class")
def server(port):
    with Process([*HTTP, "--port", str(port)], PORT_HEALTH=str(port + 1), API_KEY=KEY) as server:
        server.wait_log(f"listening on 127.0.0.1:{port + 1}")
        with client_of(port + 1) as health:
            server.first_ping = health.get("/ping").status_code
            wait_for(lambda: health.get("/ping").status_code == 200, START_TIMEOUT)
        yield server


@pytest.mark.engine
class TestOneServer:
    """In the order of its life."""

    @pytest.fixture
    def client(self, server, port):
        with client_of(port, headers={"Authorization": f"Bearer {KEY}"}) as client:
            yield client

    def test_ping_answers_204_until_the_engine_is_up(self, server):
        assert server.first_ping == 204

    def test_check_works_without_a_queue(self, server, port):
        with Process([*COMMAND, "check", f"http://127.0.0.1:{port}"], RUNPOD_API_KEY=KEY) as check:
            assert (check.wait(), "tokens/s" in check.stdout) == (0, True)

    def test_the_openai_client_gets_the_same_text_streamed_and_whole(self, server, port):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY)
        request = {"model": MODEL, "prompt": "The capital of France is", "temperature": 0}
        whole = client.completions.create(**request).choices[0].text
        chunks = client.completions.create(**request, stream=True)
        assert whole.startswith(" Paris")
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole

    def test_every_route_but_the_probes_needs_the_key(self, server, port):
        with client_of(port) as anonymous:
            assert anonymous.get("/ping").status_code == 200
            assert anonymous.get("/health").status_code == 200
            for route in ("/v1/models", "/metrics", "/worker/status"):
                assert anonymous.get(route, headers={"x-api-key": "wrong"}).status_code == 401
                assert anonymous.get(route, headers={"x-api-key": KEY}).status_code == 200
        assert KEY not in server.stdout + server.stderr

    def test_routes_and_sizes_are_limited_as_for_jobs(self, client):
        assert client.post("/scale_elastic_ep", json={}).status_code == 403
        assert client.post("/v1/nothing", json={}).status_code == 404
        reply = client.post("/v1/completions", json={"prompt": "Hi", "n": 10**6})
        assert reply.json()["error"]["code"] == "limit_exceeded"
        assert client.post("/v1/completions", json={"prompt": "Hi " * 5000}).status_code == 400

    def test_a_client_that_hangs_up_frees_the_engine(self, client):
        def running():
            return client.get("/worker/status").json()["load"]["running"]

        with client.stream("POST", "/v1/completions", json=ENDLESS) as reply:
            lines = reply.iter_lines()
            next(lines)
            assert running() == 1
        wait_for(lambda: running() == 0, 5)

    def test_request_headers_reach_vllm_and_the_log_counts_a_streams_tokens(self, server, client):
        body = {"prompt": "Once", "max_tokens": 3, "ignore_eos": True, "stream": True}
        reply = client.post("/v1/completions", json=body, headers={"X-Request-Id": "mine"})
        assert reply.text.count('"id":"cmpl-mine"') == 3
        server.wait_log('"input_tokens": 1, "output_tokens": 3,')

    def test_a_dead_engine_ends_each_stream_in_its_apis_form_and_then_the_server(
        self, server, client
    ):
        chat = {"messages": [{"role": "user", "content": "Count to 900."}], "stream": True}
        long = {"max_tokens": 900}
        requests = [("/v1/completions", ENDLESS)] * 34 + 2 * [
            ("/v1/chat/completions", chat | long | {"ignore_eos": True}),
            ("/v1/messages", chat | long),
            ("/v1/responses", {"input": chat["messages"], "stream": True}),
        ]
        [engine] = client.get("/worker/status").json()["engine_pids"]
        os.kill(engine, signal.SIGSTOP)  # so that no reply ends before the kill
        with ThreadPoolExecutor(len(requests)) as pool:
            replies = [pool.submit(client.post, route, json=body) for route, body in requests]
            wait_for(lambda: client.get("/worker/status").json()["load"]["running"] == 40)
            os.kill(engine, signal.SIGKILL)
        for (route, _), reply in zip(requests, replies, strict=True):
            *earlier, last = reply.result().text.strip().split("\n\n")
            assert not re.search(r'\[DONE\]|"error":\s*\{|response.failed', "".join(earlier))
            name, _, data = last.partition("data: ")
            assert name == ("" if "completions" in route else "event: error\n")
            assert json.loads(data)["error"]["code"] == "engine_died"
        assert server.wait(10) == 1
        assert server.survivors() == []
