"""Downloads over links that fail, stall, limit and lie."""

import threading
import time
from collections import Counter

import pytest

from testbed.harness import wait_for
from testbed.made_up_models import (
    INDEX,
    REPO,
    SHARDS,
    as_json,
    read,
    safetensors,
    tiny_model,
    without,
)
from testbed.xet import serve_by_xet
from tests.store.background_fetch import start_fetch
from vllm_worker.errors import Blame
from vllm_worker.store.cache import lease, partial
from vllm_worker.store.download import download, retries, xet
from vllm_worker.store.download import hub as hub_source

MB = 2**20
SMALL_PIECE = 2**16
PATIENCE = retries.TRANSFER_DELAYS


def sharded(count, size):
    names = [f"model-{number}-of-{count}.safetensors" for number in range(1, count + 1)]
    index = {INDEX: as_json(weight_map=dict(enumerate(names)))}
    return without(tiny_model(), *SHARDS) | index | {n: safetensors(n, size) for n in names}


def weight_bytes(files):
    return sum(len(content) for name, content in files.items() if name.endswith("safetensors"))


class Meter:
    """Counts the bytes of weights sent, and calls `at_limit` for each slice past a limit."""

    def __init__(self, hub, limit=float("inf"), at_limit=None):
        self.sent, self.limit, self.at_limit = Counter(), limit, at_limit
        self._lock = threading.Lock()
        hub.before_sending = self

    def __call__(self, name, count):
        if name.endswith("safetensors"):
            with self._lock:
                if within := self.sent.total() < self.limit:
                    self.sent[name] += count
            if not within:
                self.at_limit()
                raise ConnectionError


def recorded_bytes(machine):
    records = machine.volume.rglob("pieces-v1")
    return sum(sum(memoryview(record.read_bytes()).cast("I")) for record in records)


def leftovers(machine):
    return list(machine.root.rglob("*.incomplete"))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(partial, "PIECE", SMALL_PIECE)


def test_shards_land_in_the_order_of_loading_each_over_several_connections(
    machine, hub, small_pieces
):
    hub.publish(REPO, files := sharded(11, 12 * SMALL_PIECE))
    asked = []
    hub.intercept = lambda r: r.path.endswith("safetensors") and asked.append(r.path.split("-")[-3])
    assert read(machine.resolve().flags["model"]) == files
    assert Counter(asked) == {str(number): 13 for number in range(1, 12)}
    assert list(dict.fromkeys(asked)) == [str(number) for number in range(1, 12)]


def test_an_outage_at_four_fifths_is_ridden_out(machine, hub, monkeypatch):
    monkeypatch.setattr(retries, "TRANSFER_DELAYS", [delay / 20 for delay in PATIENCE])
    hub.publish(REPO, files := sharded(8, 5 * MB))
    outage = []

    def begin():
        outage.append(time.monotonic() + 10 / 20)
        meter.limit = float("inf")

    meter = Meter(hub, 0.8 * weight_bytes(files), begin)
    hub.intercept = lambda r: outage and time.monotonic() < outage[0] and r.reply(503)
    assert read(machine.resolve().flags["model"]) == files
    assert outage
    assert meter.sent.total() == weight_bytes(files)


def test_a_download_that_gave_up_is_resumed(machine, hub):
    hub.publish(REPO, files := sharded(1, 40 * MB))
    meter = Meter(hub, 32 * MB, lambda: None)
    assert machine.refusal().code == "hub_unreachable"
    meter.limit = float("inf")
    assert read(machine.resolve().flags["model"]) == files
    assert meter.sent.total() < 1.1 * weight_bytes(files)
    assert leftovers(machine) == []


@pytest.mark.parametrize("spoiled", [False, True])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_killed_download_is_resumed_and_still_verified(
    machine, hub, monkeypatch, spoiled, elsewhere
):
    # Pieces and the steps between records are a quarter of their real sizes, to save time.
    monkeypatch.setattr(partial, "PIECE", 4 * MB)
    sizes = {f"{partial.__name__}.PIECE": 4 * MB, f"{download.__name__}._RECORD_EVERY": 2 * MB}
    hub.publish(REPO, files := sharded(1, 25 * MB))
    released = threading.Event()
    meter = Meter(hub, 20 * MB, released.wait)
    first = start_fetch(machine, machine.root / "log", sizes)
    try:
        wait_for(lambda: meter.sent.total() >= 20 * MB and recorded_bytes(machine) > 17.5 * MB)
    finally:
        first.kill()
        first.join()
        released.set()
    if elsewhere:  # nothing then proves that it is dead
        monkeypatch.setattr("vllm_worker.system.processes._process_space", lambda: "another host")
        monkeypatch.setattr(lease, "STALE_AFTER", 0.3)
    if spoiled:
        with next(machine.volume.rglob("data")).open("r+b") as data:
            data.seek(MB)
            data.write(b"wrong")
    meter = Meter(hub)
    assert read(machine.resolve().flags["model"]) == files
    assert spoiled or meter.sent.total() < 7.5 * MB
    assert leftovers(machine) == []


def test_a_server_that_ignores_ranges_is_read_in_one_stream(machine, hub, small_pieces):
    hub.publish(REPO, files := tiny_model(shard_size=3 * MB))
    hub.intercept = lambda request: request.headers.__delitem__("Range")
    assert read(machine.resolve().flags["model"]) == files


def test_the_hub_is_asked_for_a_link_once_and_again_when_that_expires(machine, hub, small_pieces):
    files = tiny_model(shard_size=40 * SMALL_PIECE)
    with type(hub)() as cdn:
        hub.publish(REPO, files), cdn.publish(REPO, files)
        hub.intercept = lambda r: "/resolve/" in r.path and r.reply(302, Location=cdn.url + r.path)
        cdn.intercept = lambda r: (
            len(cdn.requests) == 30 and r.reply(403, X_Error_Message="Expired")
        )
        assert read(machine.resolve().flags["model"]) == files
    assert hub.downloads[SHARDS[0]] < 20 < cdn.downloads[SHARDS[0]]


@pytest.fixture
def by_xet(machine, hub, monkeypatch):
    monkeypatch.setattr(hub_source.HubSource, "_prefers_xet", lambda _, file: file.name in SHARDS)
    hub.publish(REPO, files := tiny_model(shard_size=3 * MB))
    serve_by_xet(hub, SHARDS[0], files[SHARDS[0]])
    return files


def test_a_file_comes_by_xet_where_the_hub_offers_it(machine, hub, by_xet):
    assert read(machine.resolve().flags["model"]) == by_xet
    assert "GET /block" in hub.requests
    assert (hub.downloads[SHARDS[0]], hub.downloads[SHARDS[1]]) == (0, 1)


def test_a_silent_xet_server_is_given_up_for_later_files_too(machine, hub, by_xet, monkeypatch):
    monkeypatch.setattr(xet, "SILENCE_SECONDS", 1)
    answer, over = hub.intercept, threading.Event()
    hub.intercept = lambda r: over.wait() if r.path == "/block" else answer(r)
    try:
        assert read(machine.resolve().flags["model"]) == by_xet
        wait_for(lambda: "xet" not in [thread.name for thread in threading.enumerate()], 10)
    finally:
        over.set()
    assert [line for line in hub.requests if line.startswith("HEAD") and SHARDS[1] in line] == []


def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(machine, hub):
    hub.publish(REPO, tiny_model())
    opens = time.monotonic() + 1.5
    limit = {"RateLimit": '"api";r=0;t=2'}
    hub.intercept = lambda request: time.monotonic() < opens and request.reply(429, **limit)
    assert read(machine.resolve().flags["model"]) == tiny_model()


def test_a_token_without_access_to_gated_repos_is_the_deployments_fault(machine, hub):
    hub.publish(REPO, tiny_model())
    said = "Please enable access to public gated repositories"
    hub.intercept = lambda r: "/resolve/" in r.path and r.reply(403, X_Error_Message=said)
    error = machine.refusal(HF_TOKEN="hf_not_a_real_token")
    assert (error.code, error.blame) == ("model_gated", Blame.DEPLOYMENT)
    assert said in error.message


def test_other_copies_of_the_model_in_folders_are_left_out(machine, hub):
    copies = ("last-checkpoint", "fp8", "variants/4bit")
    parts = dict.fromkeys(
        ["2_Dense/model.safetensors", "audio_tokenizer/model.safetensors"], safetensors()
    )
    others = {f"{folder}/{name}": data for folder in copies for name, data in tiny_model(1).items()}
    hub.publish(REPO, tiny_model() | parts | others)
    assert read(machine.resolve().flags["model"]) == tiny_model() | parts
