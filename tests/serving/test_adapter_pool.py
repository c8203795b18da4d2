"""Adapters on demand, on real files and sources, with a stand-in for the engine's part."""

import asyncio
import threading
from unittest import mock

import pytest

from testbed.real_models import write_adapter
from testbed.sources import Hub
from tests.runpod_queue.rig import until
from vllm_worker.engine.adapter_fit.refusal import Refusal
from vllm_worker.errors import WorkerError
from vllm_worker.runpod_queue import Slots
from vllm_worker.serving import adapter_pool
from vllm_worker.serving.adapter_pool import AdapterPool
from vllm_worker.store import Access, adapter_sources
from vllm_worker.store.adapter_sources import AdapterSources, Base

pytestmark = pytest.mark.anyio


class Loaded(dict):
    async def load(self, name, path):
        assert name not in self
        self[name] = (path / "adapter_model.safetensors").read_bytes()

    async def unload(self, name):
        del self[name]


@pytest.fixture
def hub():
    with Hub() as server:
        yield server


@pytest.fixture
def loaded():
    return Loaded()


@pytest.fixture
def pool(tmp_path, hub, loaded):
    base = Base(["acme/Base-8B"], max_rank=16)
    places, access = [str(tmp_path / "shelf"), "acme/*"], Access(variables={"HF_ENDPOINT": hub.url})
    return AdapterPool(AdapterSources(places, access, base), loaded, tmp_path / "local")


async def test_no_name_leads_out_of_the_folder_or_to_a_request(pool, hub, tmp_path):
    write_adapter(tmp_path / "private")
    (tmp_path / "shelf").mkdir()
    (tmp_path / "shelf/link").symlink_to(tmp_path / "private")
    names = [
        "../private",
        str(tmp_path / "private"),
        "link",
        "other/a",
        "acme/../x",
        "a\0",
        "s3://b/a",
    ]
    assert [await pool.acquire(name) for name in names] == [None] * len(names)
    assert hub.requests == []


async def test_jobs_share_one_fetch_and_no_other_waits_for_it(pool, hub, tmp_path):
    hub.publish("acme/slow", write_adapter(tmp_path / "upload"))
    write_adapter(tmp_path / "shelf/quick")
    release = threading.Event()
    hub.before_sending = lambda *_: release.wait(30)
    waiting = [asyncio.create_task(pool.acquire("acme/slow")) for _ in range(5)]
    assert await pool.acquire("quick")
    waiting.pop(0).cancel()
    assert not any(task.done() for task in waiting)
    release.set()
    assert all(await asyncio.gather(*waiting))
    assert set(hub.downloads.values()) == {1}


async def test_a_late_adapter_is_found_and_a_new_version_waits_for_the_old_ones_jobs(
    pool, hub, loaded, tmp_path, monkeypatch
):
    monkeypatch.setattr(adapter_pool, "REMOTE_CHECK_SECONDS", 0)
    assert await pool.acquire("acme/a") is None
    hub.publish("acme/a", write_adapter(tmp_path / "first"))
    release, first = await pool.acquire("acme/a"), loaded["acme/a"]
    hub.publish("acme/a", write_adapter(tmp_path / "second", seed=1))
    (await pool.acquire("acme/a"))()  # served at once, and the check behind it finds the new one
    await until(lambda: "acme/a" not in pool._entries)
    later = asyncio.create_task(pool.acquire("acme/a"))
    await asyncio.sleep(0.3)
    assert (loaded["acme/a"], later.done()) == (first, False)
    release()
    assert await later
    assert loaded["acme/a"] != first


@pytest.fixture
def answers(monkeypatch):
    """Set when the test ends. Every job has its adapter checked again."""
    monkeypatch.setattr(adapter_pool, "REMOTE_CHECK_SECONDS", 0)
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("fault", ["silence", "429", "silence in a new version's download"])
async def test_a_loaded_adapter_is_served_whatever_its_source_does(
    pool, hub, loaded, tmp_path, answers, fault
):
    hub.publish("acme/a", write_adapter(tmp_path / "first"))
    (await pool.acquire("acme/a"))()
    first, asked = loaded["acme/a"], []

    def intercept(request):
        if answers.is_set() or ("download" in fault and "/resolve/" not in request.path):
            return False
        asked.append(request.path)
        return request.reply(429, Retry_After="1") if fault == "429" else not answers.wait(60)

    hub.intercept = intercept
    hub.publish("acme/a", write_adapter(tmp_path / "second", seed=1))
    (await pool.acquire("acme/a"))()
    await until(lambda: asked)
    for release in await asyncio.gather(*(pool.acquire("acme/a") for _ in range(30))):
        release()
    assert (loaded["acme/a"], list(pool._updates)) == (first, ["acme/a"])
    answers.set()
    await until(lambda: loaded.get("acme/a") not in (None, first))


async def test_a_folders_adapter_waits_for_no_silent_source(
    hub, loaded, tmp_path, answers, monkeypatch
):
    access = Access(variables={"HF_ENDPOINT": hub.url})
    sources = AdapterSources(["acme/*", str(tmp_path / "shelf")], access, Base([], 16))
    pool = AdapterPool(sources, loaded, tmp_path / "local")
    write_adapter(tmp_path / "shelf/acme/a")
    assert await pool.acquire("acme/a")
    hub.intercept = lambda _: not answers.wait(60)
    assert await pool.acquire("acme/a")
    monkeypatch.setattr(adapter_pool, "_FOLDER_SECONDS", 0.05)
    monkeypatch.setattr(adapter_sources, "_in_folder", lambda *_: answers.wait(60) and None)
    assert await pool.acquire("acme/a")
    assert list(pool._updates) == ["acme/a"]


async def test_a_removed_adapter_is_dropped_by_the_check_behind_a_job(
    pool, hub, loaded, tmp_path, answers
):
    hub.publish("acme/a", write_adapter(tmp_path / "first"))
    (await pool.acquire("acme/a"))()
    hub.refs.clear()
    (await pool.acquire("acme/a"))()
    await until(lambda: not loaded)
    assert await pool.acquire("acme/a") is None


async def test_a_job_that_finds_the_waiting_room_full_gives_its_slot_up(
    pool, hub, tmp_path, answers, monkeypatch
):
    monkeypatch.setattr(adapter_pool, "_CROWDED_SECONDS", 0.6)
    hub.publish("acme/a", write_adapter(tmp_path / "first"))
    hub.intercept = lambda _: not answers.wait(60)
    slots = Slots(3, waiting_places=2)

    async def job():
        async with slots.holding():
            return await pool.acquire("acme/a")

    jobs = [asyncio.create_task(job()) for _ in range(3)]
    (third,), waiting = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
    with pytest.raises(WorkerError) as raised:
        await third
    assert (raised.value.code, raised.value.to_dict()["retryable"]) == ("adapter_not_ready", True)
    assert slots.free == 3
    answers.set()
    assert all(await asyncio.gather(*waiting))


async def test_the_least_used_is_evicted_and_never_one_in_use(pool, loaded, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_pool, "MOST_ADAPTERS", 3)
    for name in "abcd":
        write_adapter(tmp_path / "shelf" / name)
    await pool.acquire("a")
    for name in "bcbd":
        (await pool.acquire(name))()
    assert set(loaded) == {"a", "b", "d"}
    assert len(list((tmp_path / "local").rglob("*.safetensors"))) == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rank": 32}, "limit is 16"),
        ({"init_lora_weights": "pissa"}, "`init_lora_weights` pissa"),
        ({"base_model_name_or_path": "acme/Other-8B"}, "trained on acme/Other-8B"),
        ({}, "Pickled weights are never read"),
    ],
)
async def test_a_bad_adapter_fails_for_good_and_is_fetched_once(
    pool, hub, tmp_path, options, words
):
    files = write_adapter(tmp_path / "upload", **options)
    if not options:
        files["adapter_model.bin"] = files.pop("adapter_model.safetensors")
    hub.publish("acme/bad", files)
    for _ in range(2):
        with pytest.raises(WorkerError, match=words) as raised:
            await pool.acquire("acme/bad")
        assert (raised.value.code, raised.value.to_dict()["retryable"]) == (
            "adapter_unusable",
            False,
        )
    assert set(hub.downloads.values()) == {1}
    assert "adapter_model.bin" not in hub.downloads


async def test_a_refusal_is_kept_with_its_fix_and_an_engines_fault_is_not(pool, loaded, tmp_path):
    write_adapter(tmp_path / "shelf/a")
    refusal = Refusal("it holds NaN.", "Train it again.").text("a")
    loaded.load = mock.AsyncMock(side_effect=[ValueError("Executor failed."), ValueError(refusal)])
    errors = []
    for _ in range(3):
        with pytest.raises(WorkerError) as raised:
            await pool.acquire("a")
        errors.append((raised.value.code, raised.value.hint))
    assert errors[0][0] == "engine_error"
    assert errors[1:] == [("adapter_unusable", "Train it again.")] * 2


async def test_a_quantised_mirror_of_the_base_is_the_same_base(pool, tmp_path):
    write_adapter(tmp_path / "shelf/a", base_model_name_or_path="unsloth/base-8b-unsloth-bnb-4bit")
    assert await pool.acquire("a")
