"""The platform's rules, seen from outside. The tests play the worker's side over HTTP."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import pytest

from testbed.harness import Endpoint, wait_for
from vllm_worker.emulator import bodies


@pytest.fixture
def api() -> Iterator[Endpoint]:
    with Endpoint(command=None) as running:
        yield running


def take(api: Endpoint, worker: str = "w") -> dict[str, Any]:
    return api.http.get(f"/job-take/{worker}").json()


def send(api: Endpoint, route: str, job_id: str, worker: str = "w", **body: Any) -> int:
    return api.http.post(f"/job-{route}/{worker}/{job_id}", json=body).status_code


def forget(api: Endpoint, worker: str = "w") -> None:
    for _ in range(2):
        api.http.get(f"/ping/{worker}")


def test_a_job_passes_through_its_states(api: Endpoint) -> None:
    job_id = api.run({"a": 1})
    assert api.status(job_id) == {"id": job_id, "status": "IN_QUEUE"}
    assert take(api) == {"id": job_id, "input": {"a": 1}}
    assert api.http.get("/health").json() == {
        "jobs": {"completed": 0, "failed": 0, "inProgress": 1, "inQueue": 0, "retried": 0},
        "workers": {"idle": 0, "running": 1},
    }
    send(api, "stream", job_id, output="x")
    assert api.http.get(f"/stream/{job_id}").json()["stream"] == [{"output": "x"}]
    send(api, "done", job_id, output=["x"])
    assert api.http.get(f"/stream/{job_id}").json() == {"status": "COMPLETED", "stream": []}
    reply = api.status(job_id)
    assert reply.keys() == {"id", "status", "output", "delayTime", "executionTime", "workerId"}
    assert (reply["output"], reply["workerId"]) == (["x"], "w")


def test_a_heartbeat_can_list_a_thousand_jobs(api: Endpoint) -> None:
    job_id = api.run({})
    take(api)
    for _ in range(3):
        api.http.get("/ping/w", params={"job_id": ",".join([job_id] * 1000)}).raise_for_status()
    assert api.status(job_id)["status"] == "IN_PROGRESS"


def test_runsync_gives_the_id_when_its_wait_runs_out(api: Endpoint) -> None:
    assert api.runsync({}, timeout=0.01)["status"] == "IN_QUEUE"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{", "not valid JSON"),
        ('{"input": NaN}', "NaN"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "JSON object"),
        ('{"prompt": "x"}', '"input"'),
        ('{"input": {}, "policy": 3}', "policy"),
        ('{"input": {}, "policy": {"executionTimeout": -1}}', "executionTimeout"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_body_is_refused_with_its_cause(api: Endpoint, body: str, cause: str) -> None:
    response = api.http.post("/run", content=body)
    assert (response.status_code, cause in response.json()["error"]) == (400, True)


def test_each_route_has_the_platforms_size_limit(api: Endpoint) -> None:
    def status(path: str, size: int) -> int:
        return api.http.post(path, json={"input": "x" * size}).status_code

    job_id = api.run({})
    take(api)
    for path, limit in {
        "/run": 10 * bodies.MB,
        "/runsync?wait=0": 20 * bodies.MB,
        f"/job-stream/w/{job_id}": bodies.MB,
        f"/job-done/w/{job_id}": 20 * bodies.MB,
    }.items():
        assert (status(path, limit + 1), status(path, limit - 100)) == (400, 200), path


def test_an_unknown_job_is_not_found(api: Endpoint) -> None:
    assert api.http.get("/status/nope").status_code == 404


def test_a_cancel_is_signalled_and_outlasts_a_late_result(api: Endpoint) -> None:
    job_id = api.run({})
    take(api)
    assert api.cancel(job_id) == {"id": job_id, "status": "CANCELLED"}
    assert api.http.get("/job-stop/w").json() == {"jobsToStop": [job_id]}
    send(api, "done", job_id, output=[])
    assert api.status(job_id)["status"] == "CANCELLED"
    assert api.http.post(f"/retry/{job_id}").status_code == 400


def test_a_timed_out_job_is_signalled_and_can_be_retried(api: Endpoint) -> None:
    job_id = api.run({}, executionTimeout=20)
    take(api)
    assert api.wait(job_id)["status"] == "TIMED_OUT"
    assert api.http.get("/job-stop/w").json() == {"jobsToStop": [job_id]}
    assert api.http.post(f"/retry/{job_id}").json() == {"id": job_id, "status": "IN_QUEUE"}
    assert take(api)["id"] == job_id


def test_purge_removes_only_waiting_jobs(api: Endpoint) -> None:
    job_ids = [api.run({}) for _ in range(5)]
    assert len(api.http.get("/job-take-batch/w?batch_size=2").json()) == 2
    assert api.http.post("/purge-queue").json()["removed"] == 3
    assert [api.status(i)["status"] for i in job_ids] == ["IN_PROGRESS"] * 2 + ["CANCELLED"] * 3


def test_a_job_missing_from_heartbeats_is_handed_out_once_more(api: Endpoint) -> None:
    job_id = api.run({})
    take(api)
    for _ in range(3):
        api.http.get("/ping/w", params={"job_id": f"other,{job_id}"})
    assert api.status(job_id)["status"] == "IN_PROGRESS"
    forget(api)
    assert take(api, "next")["id"] == job_id
    send(api, "done", job_id, output=["from the worker that lost it"])
    forget(api, "next")
    assert api.status(job_id)["status"] == "FAILED"


def test_a_closed_poll_is_given_no_job(api: Endpoint) -> None:
    with pytest.raises(httpx.ReadTimeout):
        api.http.get("/job-take/w", timeout=0.1)
    api.http.get("/health")
    assert api.status(api.run({}))["status"] == "IN_QUEUE"


def test_faults_touch_workers_and_not_clients(api: Endpoint) -> None:
    faults = f"{api.local.origin}/faults"
    api.http.post(faults, json={"outage_ms": 60_000, "latency_ms": 100}).raise_for_status()
    job_id = api.run({})
    assert api.http.get("/job-take/w").status_code == 503
    api.http.post(faults, json={"outage_ms": 0})
    take(api)
    started = time.monotonic()
    assert send(api, "done", job_id, output=[]) == 200
    assert time.monotonic() - started >= 0.09
    assert api.http.post(faults, json={"latency": 1}).status_code == 400


def test_the_gateway_turns_a_get_into_a_job_and_its_output_into_the_reply(api: Endpoint) -> None:
    with ThreadPoolExecutor() as pool:
        response = pool.submit(api.http.get, "/openai/v1/models")
        job = take(api)
        send(api, "done", job["id"], output=[{"data": []}])
    assert job["input"] == {"openai_route": "/v1/models"}
    assert response.result().json() == {"data": []}


@pytest.mark.parametrize("stream", [False, True])
def test_the_gateway_passes_on_an_error(api: Endpoint, stream: bool) -> None:
    with ThreadPoolExecutor() as pool:
        response = pool.submit(api.http.post, "/openai/v1/completions", json={"stream": stream})
        send(api, "done", take(api)["id"], error=json.dumps({"code": "bad"}))
    assert response.result().status_code == 500
    assert response.result().json() == {"error": {"code": "bad"}}


@pytest.mark.parametrize("ending", ["completed", "failed", "vanished", "hung up"])
def test_a_gateway_stream_never_ends_short_in_silence(api: Endpoint, ending: str) -> None:
    request = api.http.build_request("POST", "/openai/v1/completions", json={"stream": True})
    with ThreadPoolExecutor() as pool:
        opened = pool.submit(api.http.send, request, stream=True)
        job_id = take(api)["id"]
        send(api, "stream", job_id, output="data: 1\n\n")
    response = opened.result()
    if ending == "hung up":
        response.close()
        wait_for(lambda: api.status(job_id)["status"] == "CANCELLED")
        return
    if ending == "vanished":
        forget(api)
    else:
        send(api, "done", job_id, output=[], error="boom" if ending == "failed" else None)
    first, _, rest = response.read().partition(b"\n\n")
    assert first == b"data: 1"
    assert rest == b"" if ending == "completed" else rest.startswith(b'data: {"error"')
