import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from testbed.made_up_models import REPO, SHARDS, cache, read, tiny_model, without, write
from vllm_worker.errors import Blame
from vllm_worker.startup.models.model_files import (
    open_store,
    places_for,
    resolve_models,
    warn_if_moved,
)
from vllm_worker.store import Access, HubRepo, Needs, Store

OLD, NEW = "a" * 40, "b" * 40


def sources(models):
    return models.report["models"][0]["sources"]


def test_a_complete_copy_needs_neither_the_network_nor_its_libraries(machine, hub):
    cache(machine.volume, OLD, tiny_model())
    script = """if True:
        import os, sys
        from vllm_worker.vllm_facts import facts
        from vllm_worker.startup.models import model_files as models
        from vllm_worker import settings
        def forbid(event, _):
            assert not event.startswith("socket."), event
        sys.addaudithook(forbid)
        known = facts.load_facts()
        found = models.resolve_models(settings.load_settings(os.environ, known), known)
        print(found.flags["model"])
        assert not {"huggingface_hub", "boto3", "requests", "torch"} & sys.modules.keys()
    """
    result = machine.run([sys.executable, "-c", script])
    assert result.returncode == 0, result.stderr
    assert read(result.stdout.strip()) == tiny_model()


def test_the_engines_path_is_the_same_whichever_disk_holds_the_bytes(machine, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(machine.root / "hf"))
    roots = [machine.volume / "hub", machine.volume, machine.root / "hf/hub", machine.local / "hub"]
    found = []
    for root in (*roots, machine.baked):
        snapshot = cache(root, OLD, tiny_model())
        found.append(machine.resolve())
        assert found[-1].weight_files == [snapshot / name for name in SHARDS]
    assert len({(models.flags["model"], models.identity) for models in found}) == 1
    assert found[0].flags["model"].endswith(f"acme--Tiny/{OLD}")


def test_names_match_in_any_case_and_need_no_ref(machine, hub):
    cache(machine.volume, OLD, tiny_model(), ref=None, repo=REPO.lower())
    assert machine.resolve().report["commit"] == OLD
    assert hub.requests == []


@pytest.mark.parametrize("revision", [OLD, "main"])
def test_the_platforms_model_store_is_searched(machine, revision):
    folder = write(machine.root / "store/acme/tiny" / revision, tiny_model())
    places = replace(places_for(machine.settings()), platform_store=machine.root / "store")
    resolved = Store(places, Access(variables={"HF_HUB_OFFLINE": "1"})).resolve(
        HubRepo(REPO), Needs()
    )
    assert resolved.weight_files == [folder / name for name in SHARDS]


def test_a_complete_copy_is_preferred_to_a_partial_one(machine, hub):
    cache(machine.local / "hub", NEW, without(tiny_model(1), SHARDS[0]))
    cache(machine.local / "hub", OLD, without(tiny_model(), SHARDS[1]), ref=None)
    cache(machine.volume, OLD, tiny_model())
    models = machine.resolve()
    assert (models.report["commit"], set(sources(models).values())) == (OLD, {"volume"})
    assert hub.requests == []


def test_a_volume_cannot_hide_a_baked_model(machine):
    cache(machine.baked, OLD, tiny_model())
    cache(machine.volume, NEW, tiny_model(1))
    assert machine.resolve().report["commit"] == OLD


def test_two_revisions_are_never_mixed(machine, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    cache(machine.volume, OLD, without(tiny_model(), SHARDS[0]))
    cache(machine.local / "hub", NEW, without(tiny_model(1), SHARDS[1]))
    error = machine.refusal()
    assert (error.code, error.blame) == ("model_incomplete", Blame.HOST)


@pytest.mark.parametrize(
    ("held", "asked"), [("main", "v2"), (None, "v2"), ("v2", ""), ("main", NEW)]
)
def test_another_revision_is_never_substituted(machine, monkeypatch, hub, held, asked):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    cache(machine.volume, OLD, tiny_model(), ref=held)
    assert machine.refusal(MODEL_REVISION=asked).code == "model_not_cached"
    assert hub.requests == []


def test_a_pinned_download_is_not_later_taken_for_the_branch(machine, hub):
    old, new = hub.publish(REPO, tiny_model()), hub.publish(REPO, tiny_model(1))
    assert machine.resolve(MODEL_REVISION=old).report["commit"] == old
    assert machine.resolve().report["commit"] == new
    assert machine.resolve(MODEL_REVISION=old[:12]).report["commit"] == old


def test_the_hub_decides_between_snapshots_without_refs(machine, hub, monkeypatch):
    new = hub.publish(REPO, tiny_model(1))
    cache(machine.volume, OLD, tiny_model(), ref=None)
    cache(machine.volume, new, tiny_model(1), ref=None)
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert machine.refusal().code == "revision_ambiguous"
    assert machine.resolve().report["commit"] == new
    assert not hub.downloads


def test_missing_files_come_from_the_cached_commit_though_the_branch_moved(machine, hub):
    old = hub.publish(REPO, tiny_model())
    hub.publish(REPO, tiny_model(1))
    cache(machine.volume, old, without(tiny_model(), SHARDS[1]))
    assert read(machine.resolve().flags["model"]) == tiny_model()
    assert hub.downloads == {SHARDS[1]: 1}


def test_a_moved_branch_is_reported_and_followed_only_on_request(machine, hub, caplog):
    old = hub.publish(REPO, tiny_model())
    machine.resolve()
    warn_if_moved(machine.resolve(), machine.settings())
    assert "has moved" not in caplog.text
    new = hub.publish(REPO, tiny_model(1))
    cached = machine.resolve()
    warn_if_moved(cached, machine.settings())
    assert cached.report["commit"] == old
    assert "MODEL_REFRESH" in caplog.text
    refreshed = machine.resolve(MODEL_REFRESH="true")
    assert read(refreshed.flags["model"]) == tiny_model(1)
    assert refreshed.identity != cached.identity
    assert machine.resolve().report["commit"] == new
    assert hub.downloads["tokenizer.json"] == 1


def test_asking_whether_a_branch_moved_fails_quietly(machine, hub, caplog):
    hub.publish(REPO, tiny_model())
    machine.resolve()
    cached = machine.resolve()
    hub.intercept = lambda request: request.reply(503)
    caplog.clear()
    warn_if_moved(cached, machine.settings())
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


def test_a_refresh_that_cannot_reach_the_hub_starts_on_the_cache(machine, hub, caplog):
    cache(machine.volume, OLD, tiny_model())
    hub.intercept = lambda request: request.reply(503)
    models = machine.resolve(MODEL_REFRESH="true")
    warn_if_moved(models, machine.settings())
    assert models.report["commit"] == OLD
    assert "hub_unreachable" in caplog.text


def test_a_chat_template_known_to_exist_is_fetched(machine, hub):
    files = tiny_model() | {"tokenizer_config.json": b"{}", "chat_template.jinja": b"{{ x }}"}
    hub.publish(REPO, files)
    machine.resolve()
    for path in [*machine.volume.rglob("chat_template.jinja")]:
        path.resolve().unlink()
        path.unlink()
    assert machine.resolve().has_chat_template
    assert hub.downloads["chat_template.jinja"] == 2


def test_download_dir_takes_downloads_and_base_path_is_never_created(machine, hub, monkeypatch):
    hub.publish(REPO, tiny_model())
    machine.base.rmdir()
    monkeypatch.setenv("HF_HOME", str(machine.volume))
    chosen = machine.resolve(DOWNLOAD_DIR=machine.root / "chosen")
    assert chosen.weight_files[0].is_relative_to(machine.root / "chosen")
    assert machine.resolve().weight_files[0].is_relative_to(machine.local)
    open_store(machine.settings())
    for name in ("HF_HOME", "HF_HUB_CACHE", "HF_MODULES_CACHE"):
        assert Path(os.environ[name]).is_relative_to(machine.local)
    assert not machine.base.exists()


def test_the_engines_environment_does_not_hide_the_users_cache(machine, hub):
    os.environ["HF_HUB_CACHE"] = str(machine.root / "mine")
    cache(machine.root / "mine", OLD, tiny_model())
    settings = machine.settings(DOWNLOAD_DIR=machine.root / "other")
    open_store(settings)
    assert os.environ["HF_HUB_CACHE"] == str(machine.root / "other")
    assert resolve_models(settings, machine.facts).report["commit"] == OLD


@pytest.mark.parametrize(("uri", "loader"), [("s3://b/m", "runai_streamer"), ("gs://b/m", "auto")])
def test_a_streaming_loaders_uri_is_left_to_vllm(machine, uri, loader):
    assert machine.resolve(MODEL_NAME=uri, LOAD_FORMAT=loader).flags == {"model": uri}
