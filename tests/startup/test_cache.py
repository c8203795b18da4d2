import gzip
import io
import json
import os
import tarfile
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from testbed.harness import Endpoint, native_text
from testbed.real_models import linked_model
from tests.support import GREEDY
from vllm_worker.engine.parsers.subject import Choice, Subject
from vllm_worker.settings import load_settings
from vllm_worker.startup import parsers
from vllm_worker.startup.compile_cache import archive, archive_stores
from vllm_worker.startup.compile_cache import cache as startup_cache
from vllm_worker.startup.compile_cache.cache import StartupCache
from vllm_worker.vllm_facts.facts import load_facts

NOTHING = frozenset()


@pytest.fixture
def worker(tmp_path):
    """Makes the cache of a new container on the shared volume."""
    (tmp_path / "volume").mkdir()
    return lambda name, key="key": StartupCache(tmp_path / name, tmp_path / "volume", key)


def fill(cache, name="vllm/graph", data=b"compiled"):
    (cache.folder / name).parent.mkdir(parents=True, exist_ok=True)
    (cache.folder / name).write_bytes(data)
    return cache


def test_the_next_worker_gets_what_the_last_one_built(worker):
    assert worker("a").restore("model") == "miss"
    assert fill(worker("a")).publish("model", NOTHING)
    assert worker("b").restore("model") == "hit"
    assert (worker("b").folder / "vllm/graph").read_bytes() == b"compiled"
    assert worker("b").restore("model") == "local"


def test_another_model_or_configuration_misses(worker):
    fill(worker("a")).publish("model", NOTHING)
    assert worker("b").restore("another model") == "miss"
    assert worker("b", key="another key").restore("model") == "miss"


def test_an_archive_is_written_again_only_when_it_would_grow(worker):
    fill(worker("a")).publish("model", NOTHING)
    cache = worker("b")
    cache.restore("model")
    restored = cache.listing()
    assert not cache.publish("model", restored)
    assert fill(cache, "triton/kernel").publish("model", restored)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: b"",
        lambda data: bytes(len(data)),
    ],
)
def test_a_damaged_archive_is_set_aside_and_leaves_no_file(worker, damage):
    fill(worker("a"), data=os.urandom(100_000)).publish("model", NOTHING)
    archive = worker("a").archive("model")
    archive.write_bytes(damage(archive.read_bytes()))
    assert worker("b").restore("model") == "damaged"
    assert worker("b").listing() == NOTHING
    assert not archive.exists()


def test_an_archive_cannot_write_outside_its_folder(worker, tmp_path):
    archive = worker("a").archive("model")
    archive.parent.mkdir(parents=True)
    with tarfile.open(archive, "w:gz") as tar:
        tar.addfile(tarfile.TarInfo("../../escaped"), io.BytesIO())
    assert worker("b").restore("model") == "damaged"
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize("excess", ["one file", "many files", "a header", "after the end"])
def test_an_archive_that_unpacks_past_the_limit_is_ignored(worker, monkeypatch, excess):
    monkeypatch.setattr(startup_cache, "MAX_ARCHIVE_BYTES", 100_000)
    monkeypatch.setattr(archive, "_OVERHEAD_BYTES", 100_000)
    fill(worker("a"), data=bytes(100_000)).publish("model", NOTHING)
    assert worker("at the limit").restore("model") == "hit"
    sizes = {"one file": [100_001], "many files": [10_001] * 10}.get(excess, [1])
    with gzip.open(worker("a").archive("model"), "wb") as stream:
        with tarfile.open(fileobj=stream, mode="w") as tar:
            for number, size in enumerate(sizes):
                member = tarfile.TarInfo(f"vllm/{number}")
                member.size = size
                member.pax_headers = {"comment": "x" * 300_000 * (excess == "a header")}
                tar.addfile(member, io.BytesIO(bytes(size)))
        stream.write(bytes(300_000 * (excess == "after the end")))
    assert worker("b").restore("model") == "damaged"
    assert not [path for path in worker("b").local_root.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "note",
    [
        {"tools": "no_such_parser"},
        {"tools": ["hermes"]},
        {"tools": "hermes", "reasoning": "hermes"},
        {"nearest": "no_such_parser"},
        {"tools": "hermes", "may_never_think": "no"},
        {"parser": "hermes"},
    ],
)
def test_a_note_that_names_no_real_parser_is_ignored_and_replaced(worker, tmp_path, note):
    (tmp_path / "chat_template.jinja").write_text("{{ tools }}")
    subject, settings = Subject(tokenizer=str(tmp_path)), load_settings({}, load_facts())
    worker("a").remember(parsers._topic(subject), note)
    worker("a").publish("model", NOTHING)
    worker("b").restore("model")
    assert parsers.known_choice(settings, subject, worker("b")) is None
    restored, right = worker("b").listing(), Choice("hermes", "qwen3", writes_calls=True)
    worker("b").remember(parsers._topic(subject), asdict(right))
    assert worker("b").publish("model", restored)
    worker("c").restore("model")
    assert parsers.known_choice(settings, subject, worker("c")) == right


def test_sizes_are_bounded_and_the_oldest_archive_goes_first(worker, monkeypatch):
    monkeypatch.setattr(startup_cache, "MAX_ARCHIVE_BYTES", 20_000)
    monkeypatch.setattr(archive_stores, "MAX_FOLDER_BYTES", 25_000)
    assert not fill(worker("big"), data=bytes(20_001)).publish("model", NOTHING)
    cache = fill(worker("a"), data=os.urandom(10_000))
    for age, model in enumerate(["old", "newer", "newest"]):
        cache.publish(model, NOTHING)
        os.utime(cache.archive(model), (age, age))
    assert [cache.archive(m).exists() for m in ("old", "newer", "newest")] == [False, True, True]


def test_a_missing_volume_is_never_created(tmp_path):
    cache = fill(StartupCache(tmp_path / "local", tmp_path / "volume", "key"))
    assert not cache.publish("model", NOTHING)
    assert not (tmp_path / "volume").exists()


def test_the_owners_cache_folder_is_kept_only_if_it_can_be_written(worker, tmp_path):
    chosen = {"VLLM_CACHE_ROOT": "/proc/unwritable", "TRITON_CACHE_DIR": str(tmp_path / "mine")}
    variables = worker("a").environment(chosen)
    assert variables["VLLM_CACHE_ROOT"].startswith(str(tmp_path / "a"))
    assert "TRITON_CACHE_DIR" not in variables


@pytest.mark.engine
def test_a_stale_archive_is_set_aside_and_the_start_tried_again(tmp_path):
    volume, local = tmp_path / "volume", tmp_path / "local"
    volume.mkdir()
    variables = {
        "MODEL_NAME": linked_model(tmp_path / "model"),
        "BASE_PATH": str(volume),
        "LOCAL_CACHE_DIR": str(local),
        "RUNNER": "generate",
    }
    with Endpoint(**variables) as endpoint:
        assert endpoint.wait_ready().worker_status()["startup"]["cache"] == "miss"
        endpoint.wait_log("start-up cache published")

    # An entry that passes vLLM's own check and is wrong.
    [archive] = volume.rglob("*.tar.gz")
    [folder] = (local / "startup" / "v1").iterdir()
    [entry] = folder.rglob("*Llama*.json")
    stale = json.loads(entry.read_text())
    stale["modelinfo"]["is_text_generation_model"] = False
    entry.write_text(json.dumps(stale))
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(entry, str(entry.relative_to(folder)))
    local.rename(tmp_path / "the last container's disk")

    with Endpoint(**variables) as endpoint:
        assert native_text(endpoint.runsync(GREEDY, timeout=300)["output"]).startswith(" Paris")
        assert "start-up cache: hit" in endpoint.log
        assert "start-up cache set aside" in endpoint.log
        endpoint.wait_log("start-up cache published")
    assert archive.exists()
    assert archive.with_suffix(".bad").exists()


@pytest.mark.parametrize("library", ["HUMMING", "TILELANG", "QUACK", "CUTE_DSL", "TRITON"])
def test_every_kernel_cache_travels_and_no_work_file_does(worker, library):
    variables = worker("a").environment({})
    for name in (f"{library}_CACHE_DIR", "HUMMING_TMP_DIR", "TILELANG_TMP_DIR"):
        os.makedirs(variables[name])
        Path(variables[name], name).touch()
    worker("a").publish("model", NOTHING)
    assert worker("b").restore("model") == "hit"
    assert os.listdir(worker("b").environment({})[f"{library}_CACHE_DIR"]) == [
        f"{library}_CACHE_DIR"
    ]
    assert len(worker("b").listing()) == 1


def test_a_note_reaches_the_next_worker_under_its_own_subject(worker):
    worker("a").remember(["savings", 24], {"enforce_eager": True})
    worker("a").publish("model", NOTHING)
    worker("b").restore("model")
    assert worker("b").recall(["savings", 24]) == {"enforce_eager": True}
    assert worker("b").recall(["savings", 48]) == {}


def test_a_file_that_is_there_already_does_not_stop_the_restore(worker):
    fill(worker("a")).publish("model", NOTHING)
    assert fill(worker("b"), "flashinfer/written-by-the-import").restore("model") == "hit"
    assert worker("b").listing() == {"vllm/graph", "flashinfer/written-by-the-import"}


def test_pruning_leaves_what_is_not_ours(worker, monkeypatch):
    stray = worker("a").archive("model").with_name("notes.txt")
    stray.parent.mkdir(parents=True)
    stray.write_bytes(bytes(2000))
    monkeypatch.setattr(archive_stores, "MAX_FOLDER_BYTES", 1000)
    assert fill(worker("a")).publish("model", NOTHING)
    assert stray.exists()
    assert worker("a").archive("model").exists()


def test_a_named_store_is_read_before_the_volume_and_needs_none(worker, tmp_path):
    home = archive_stores.FolderStore(tmp_path / "image/v1")
    fill(worker("a"), data=b"from the volume").publish("model", NOTHING)
    assert replace(worker("b"), named_store=home).restore("model") == "hit"
    fill(replace(worker("c"), volume=None, named_store=home), data=b"baked").publish(
        "model", NOTHING
    )
    assert replace(worker("d"), named_store=home).restore("model") == "hit"
    assert (worker("d").folder / "vllm/graph").read_bytes() == b"baked"
