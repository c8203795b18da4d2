"""A file of the right size with other bytes is fetched again, or refused."""

import json
import os
import shutil
from pathlib import Path

import pytest

from testbed.made_up_models import (
    REPO,
    SHARDS,
    as_json,
    cache,
    read,
    safetensors,
    tiny_model,
    without,
    write,
)
from testbed.real_models import write_adapter
from testbed.sources import zero_some
from tests.support import COMMAND, with_mounts
from vllm_worker.cli import main
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.startup.models.model_files import open_store
from vllm_worker.store import Access, HubRepo, Needs, checksum
from vllm_worker.store.adapter_sources import AdapterSources, Base
from vllm_worker.store.audit import Audit, ChangedFiles
from vllm_worker.store.checksum import Checksum


@pytest.fixture
def hashed(monkeypatch):
    """The weight files that have been read to hash them, downloads aside."""
    paths, fits = [], Checksum.fits

    def counted(self, path, *readers):
        if path.stat().st_size > 4096:
            paths.append(path)
        return fits(self, path, *readers)

    monkeypatch.setattr(Checksum, "fits", counted)
    return paths


def by_us(machine, hub):
    return machine.resolve().weight_files[0].parent


def by_the_hubs_client(machine, hub):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(REPO, cache_dir=machine.volume, endpoint=hub.url))


def with_blob_names_alone(machine, hub):
    snapshot = by_us(machine, hub)
    shutil.rmtree(snapshot.parents[1] / ".vllm-worker")
    return snapshot


def with_a_record_alone(machine, hub):
    snapshot = by_us(machine, hub)
    shutil.rmtree(snapshot)
    shutil.rmtree(snapshot.parents[1] / "blobs")
    return write(snapshot, tiny_model())


def baked(machine, hub):
    assert main(["fetch", "--bake"]) == 0
    return by_us(machine, hub)


FILLERS = [by_us, by_the_hubs_client, with_blob_names_alone, with_a_record_alone, baked]


@pytest.mark.parametrize("fill", FILLERS)
def test_changed_weights_are_fetched_again_or_else_refused(machine, hub, monkeypatch, fill):
    hub.publish(REPO, tiny_model())
    snapshot = fill(machine, hub)
    machine.resolve()
    zero_some(snapshot / SHARDS[1])
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        error = machine.refusal()
    assert (error.code, error.blame) == ("model_incomplete", Blame.HOST)
    assert f"{SHARDS[1]} does not have the checksum" in error.message
    hub.requests.clear()
    assert read(machine.resolve().flags["model"]) == read(snapshot) == tiny_model()
    assert hub.downloads == {SHARDS[1]: 1}


def test_a_file_is_hashed_once_for_all_workers_and_never_after_its_download(machine, hub, hashed):
    hub.publish(REPO, tiny_model())
    snapshot = by_us(machine, hub)
    assert hashed == []
    shutil.rmtree(snapshot.parents[1] / ".vllm-worker")
    machine.resolve()
    assert sorted(hashed) == sorted((snapshot / name).resolve() for name in SHARDS)
    elsewhere = machine.base.rename(machine.root / "mounted-elsewhere")
    hub.requests.clear()
    machine.resolve(BASE_PATH=elsewhere, LOCAL_CACHE_DIR=machine.root / "another-disk")
    assert (len(hashed), hub.requests) == (2, [])


def test_weights_that_the_engine_will_not_load_are_not_read(machine, hub, hashed):
    others = ["pytorch_model.bin", "onnx/model.onnx", "original/consolidated.00.pth"]
    hub.publish(REPO, tiny_model() | {name: safetensors(name) for name in others})
    by_the_hubs_client(machine, hub)
    machine.resolve(LOAD_FORMAT="dummy")
    assert hashed == []
    machine.resolve()
    assert len(hashed) == len(SHARDS)


def test_a_read_only_cache_is_mended_on_local_disk_and_hashed_once_there(machine, hub):
    hub.publish(REPO, tiny_model())
    zero_some(with_blob_names_alone(machine, hub) / SHARDS[0])
    hub.requests.clear()
    script = """if True:
        import logging, os
        from vllm_worker.vllm_facts import facts
        from vllm_worker import settings
        from vllm_worker.startup.models.model_files import resolve_models
        logging.basicConfig(level="INFO")
        known = facts.load_facts()
        print(resolve_models(settings.load_settings(os.environ, known), known).flags["model"])
    """
    command = [*with_mounts(read_only=machine.base), COMMAND[0], "-c", script]
    first, second = machine.run(command), machine.run(command)
    assert read(second.stdout.strip()) == tiny_model()
    assert hub.downloads == {SHARDS[0]: 1}
    assert "audit:hashed" in first.stderr
    assert "audit:hashed" not in second.stderr


def test_a_changed_blob_is_not_lent_to_the_next_commit(machine, hub):
    hub.publish(REPO, tiny_model())
    zero_some(by_us(machine, hub) / SHARDS[0])
    newer = tiny_model() | {"generation_config.json": b"{}"}
    hub.publish(REPO, newer)
    assert read(machine.resolve(MODEL_REFRESH="true").flags["model"]) == newer


def test_a_snapshot_that_is_named_as_a_folder_is_mended(machine, hub):
    hub.publish(REPO, tiny_model())
    snapshot = by_us(machine, hub)
    zero_some(snapshot / SHARDS[0])
    assert read(machine.resolve(MODEL_NAME=snapshot).flags["model"]) == tiny_model()


@pytest.mark.parametrize("fill", [by_us, with_blob_names_alone])
def test_a_changed_small_file_is_seen_by_doctor_fetched_again_and_kept(
    machine, hub, capsys, monkeypatch, fill
):
    hub.publish(REPO, tiny_model())
    snapshot, edit = fill(machine, hub), as_json(model={"vocab": {"b": 0}})
    zero_some(snapshot / "tokenizer.json")
    (snapshot / "tokenizer.json").write_bytes(edit)
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert main(["doctor", "--json"]) == 1
        report = json.loads(capsys.readouterr().out)
        assert report["models"][0]["error"] == machine.refusal().to_owners_dict()
    assert read(machine.resolve(MODEL_NAME=snapshot).flags["model"])["tokenizer.json"] == edit
    assert read(machine.resolve().flags["model"]) == tiny_model()
    assert [*read(snapshot.parents[1] / ".vllm-worker/replaced").values()] == [edit]


def test_adapters_and_files_that_only_a_models_code_opens_count_too(machine, hub):
    extras = {"sparse_linear.pt": safetensors(1), "labels.txt": b"one two three four"}
    write_adapter(machine.root / "trained")
    adapter = read(machine.root / "trained")
    hub.publish(REPO, tiny_model() | extras)
    hub.publish("acme/lora", adapter)
    *_, weights = machine.resolve(LORA_MODULES="a=acme/lora").weight_files
    snapshot = by_us(machine, hub)
    for path in (weights, *(snapshot / name for name in extras)):
        zero_some(path)
    flags = machine.resolve(LORA_MODULES="a=acme/lora").flags
    assert read(flags["model"]) == tiny_model() | extras
    assert read(flags["lora_modules"][0]["path"]) == adapter


def test_a_fetched_adapter_that_is_loaded_on_demand_is_held_to_its_hash(machine, hub):
    weights = "adapter_model.safetensors"
    hub.publish("acme/lora", write_adapter(machine.root / "trained"))
    assert main(["fetch", "acme/lora", "--local-dir", str(machine.root)]) == 0
    sources = AdapterSources([str(machine.root / "acme")], Access(), Base((), 8))
    sources.fetch(sources.find("lora"), machine.root / "first")
    zero_some(machine.root / "acme/lora" / weights)
    with pytest.raises(WorkerError, match="does not have the checksum"):
        sources.fetch(sources.find("lora"), machine.root / "second")


def test_a_fetched_folder_is_refused_until_it_is_fetched_again(machine, hub, hashed):
    hub.publish(REPO, tiny_model())
    fetch, folder = ["fetch", REPO, "--local-dir", str(machine.root)], machine.root / REPO
    assert main(fetch) == main(fetch) == 0
    write(folder, {"generation_config.json": as_json(eos_token_id=3)})
    assert read(machine.resolve(MODEL_NAME=folder).flags["model"]) != tiny_model()
    assert hashed == []
    zero_some(folder / SHARDS[0])
    for origin in ("", REPO):
        error = machine.refusal(MODEL_NAME=folder, MODEL_ORIGIN=origin)
        assert (error.code, error.blame) == ("model_incomplete", Blame.DEPLOYMENT)
        assert SHARDS[0] in error.message
    assert main(fetch) == 0
    assert read(machine.resolve(MODEL_NAME=folder).flags["model"]) == tiny_model()


def test_a_fine_tune_saved_over_a_fetched_folder_starts_once_the_records_are_gone(machine, hub):
    hub.publish(REPO, tiny_model())
    assert main(["fetch", REPO, "--local-dir", str(machine.root)]) == 0
    zero_some(machine.root / REPO / SHARDS[0])
    folder = write(machine.root / REPO, tiny_model(1))
    assert ".vllm-worker" in machine.refusal(MODEL_NAME=folder).hint
    shutil.rmtree(folder / ".vllm-worker")
    assert read(machine.resolve(MODEL_NAME=folder).flags["model"]) == tiny_model(1)


def test_a_folder_of_the_hubs_client_is_held_to_its_notes_until_it_is_written_to(machine, hub):
    from huggingface_hub import snapshot_download

    hub.publish(REPO, tiny_model())
    folder = Path(snapshot_download(REPO, local_dir=machine.root / "m", endpoint=hub.url))
    assert machine.resolve(MODEL_NAME=folder).weight_files
    zero_some(folder / SHARDS[0])
    assert SHARDS[0] in machine.refusal(MODEL_NAME=folder).message
    later = (folder / SHARDS[0]).stat().st_mtime + 60
    os.utime(folder / SHARDS[0], (later, later))
    assert machine.resolve(MODEL_NAME=folder).weight_files


def test_a_file_that_another_worker_replaces_under_the_engine_is_noticed(machine, hub):
    hub.publish(REPO, tiny_model())
    shard = by_us(machine, hub) / SHARDS[0]
    zero_some(shard)
    store = open_store(machine.settings())
    audit = Audit([store.prepare(store.survey(HubRepo(REPO), Needs()))])
    machine.resolve(LOCAL_CACHE_DIR=machine.root / "another-disk")
    with pytest.raises(ChangedFiles, match="was replaced"):
        audit.run()


def test_files_with_no_known_hash_are_neither_read_nor_written_beside(machine, hub, hashed):
    snapshot = cache(machine.volume, "a" * 40, tiny_model())
    folder = write(machine.root / "m", without(tiny_model(), "generation_config.json"))
    machine.resolve()
    machine.resolve(MODEL_NAME=folder)
    assert (hashed, hub.requests) == ([], [])
    assert not (snapshot.parents[1] / ".vllm-worker").exists()
    assert not (folder / ".vllm-worker").exists()


@pytest.mark.parametrize("size", [0, 9, 10, 11, 95])
def test_each_byte_is_read_once_and_in_order_though_reads_fall_short(tmp_path, monkeypatch, size):
    content, counts, pread = bytes(range(size)), [], os.pread
    hasher = Checksum("sha256", "0" * 64).hasher(size)
    hasher.update(content)

    def short_read(descriptor, count, offset):
        counts.append(len(data := pread(descriptor, min(count, 7), offset)))
        return data

    monkeypatch.setattr(checksum, "_BLOCK_BYTES", 10)
    monkeypatch.setattr(os, "pread", short_read)
    assert Checksum("sha256", hasher.hexdigest()).fits(write(tmp_path, {"a": content}) / "a", 3)
    assert sum(counts) == size
