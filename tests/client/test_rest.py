"""Which requests to RunPod's API are repeated."""

import time

import pytest

from testbed.rest_api import KEY
from vllm_worker.client import rest
from vllm_worker.errors import WorkerError


@pytest.fixture
def pauses(monkeypatch):
    """A clock on which a pause takes no time."""
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + sum(taken))
    return taken


@pytest.fixture
def client(api, pauses, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    api.endpoints.append({"id": "ep0", "name": "tiny", "gpu": {}})
    return rest.RestClient(KEY, {"RUNPOD_REST_URL": api.url})


def test_an_update_is_repeated_until_it_is_answered(client, api, pauses):
    api.faults = [503, "lost", 429]
    assert client.update("ep0", {"disk": 30})["disk"] == 30
    assert (len(api.writes), pauses[-1]) == (4, 1)


@pytest.mark.parametrize(
    ("status", "code", "requests"),
    [(500, "runpod_unreachable", 5), (429, "runpod_refused", 5), (422, "runpod_refused", 1)],
)
def test_a_lasting_fault_is_named(client, api, status, code, requests):
    api.faults = [status] * 9
    with pytest.raises(WorkerError, match=f"{code}.*HTTP {status}"):
        client.update("ep0", {"disk": 30})
    assert len(api.writes) == requests


def test_a_creation_that_may_have_arrived_is_not_repeated(client, api):
    api.faults = [503]
    with pytest.raises(WorkerError, match="only if there is none"):
        client.create({"name": "new"})
    assert len(api.writes) == 1


def test_a_long_wait_is_left_to_the_user(client, api, pauses, monkeypatch):
    monkeypatch.setattr(rest, "_LONGEST_WAIT_SECONDS", 0.5)
    api.faults = [429]
    with pytest.raises(WorkerError, match="Run this again in 1 seconds"):
        client.update("ep0", {"disk": 30})
    assert pauses == []
