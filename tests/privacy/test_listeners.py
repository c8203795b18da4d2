"""Whom the local endpoint and HTTP mode let in."""

import httpx
import pytest

from testbed.harness import Endpoint
from testbed.scripted_engine import scripted_worker
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.modes.http_app import HttpApp
from vllm_worker.settings import check_listener, load_settings
from vllm_worker.vllm_facts.facts import load_facts

pytestmark = pytest.mark.anyio

PAGE, REBOUND = {"Origin": "https://site.example"}, {"Host": "site.example:8000"}
STRANGERS = [
    PAGE | {"Content-Type": "text/plain"},
    REBOUND,
    {"Origin": "null"},
    {"Origin": "http://localhost.site.example"},
    {"Sec-Fetch-Site": "cross-site"},
]
OWNERS = [{}, {"Host": "localhost:8000"}, {"Host": "[::1]:80"}, {"Origin": "http://localhost:3000"}]
JOB = {"prompt": "Hi", "max_tokens": 1}


def test_no_web_page_reaches_any_route_of_the_local_endpoint():
    with Endpoint(command=None) as endpoint:
        routes = ("/run", "/runsync", "/purge-queue", "/openai/v1/completions")
        for url in (*routes, f"{endpoint.local.origin}/faults"):
            for headers in STRANGERS:
                reply = endpoint.http.post(url, json={"input": JOB}, headers=headers)
                assert reply.status_code == 403
        assert not endpoint.local.queue.jobs
        for headers in OWNERS:
            assert endpoint.http.post("/run", json={"input": JOB}, headers=headers).is_success


def client_of(worker):
    transport = httpx.ASGITransport(HttpApp(worker))
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")


@pytest.mark.parametrize(
    ("variables", "headers", "status"),
    [
        *(({}, headers, 403) for headers in STRANGERS),
        *(({}, headers, 200) for headers in OWNERS),
        ({"HOST": "0.0.0.0"}, REBOUND, 200),
        ({"HOST": "0.0.0.0"}, PAGE, 403),
        ({"ALLOWED_ORIGINS": '["https://site.example"]'}, PAGE, 200),
        ({"RUNPOD_ENDPOINT_ID": "e", "MODEL_NAME": "a/b"}, PAGE | REBOUND, 200),
        ({"API_KEY": "k"}, PAGE | REBOUND | {"x-api-key": "k"}, 200),
        ({"API_KEY": "k"}, {}, 401),
    ],
)
async def test_whom_http_mode_lets_in(variables, headers, status):
    async with client_of(scripted_worker(variables)) as client:
        reply = await client.post("/v1/completions", json=JOB, headers=headers)
    assert reply.status_code == status


@pytest.mark.parametrize("route", ["/ping", "/health"])
async def test_a_probe_needs_no_key_and_learns_only_the_code(route):
    worker = scripted_worker({"API_KEY": "k"})
    async with client_of(worker) as client:
        assert (await client.get(route)).status_code == 200
        worker.lose_engine(WorkerError("engine_died", "In detail.", blame=Blame.HOST))
        reply, keyed = await client.get(route), await client.get(route, headers={"x-api-key": "k"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "engine_died")
    assert ("In detail" in reply.text, "In detail" in keyed.text) == (False, True)


def test_under_kubernetes_it_takes_a_key_or_the_owners_word():
    def settings(**variables):
        return load_settings({"KUBERNETES_SERVICE_HOST": "k", **variables}, load_facts())

    with pytest.raises(WorkerError, match=r"API_KEY is not set.*HOST=0\.0\.0\.0"):
        check_listener(settings())
    behind_the_gateway = {"RUNPOD_ENDPOINT_ID": "e", "MODEL_NAME": "a/b"}
    for variables in ({"API_KEY": "k"}, {"HOST": "0.0.0.0"}, behind_the_gateway):
        check_listener(settings(**variables))
        assert settings(**variables).host == "0.0.0.0"
