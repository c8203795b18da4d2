"""No engine serves what another worker wrote under it, even where a file's times hide that."""

import os
from pathlib import Path
from unittest import mock

import pytest

from testbed.made_up_models import REPO, SHARDS, as_json, read, tiny_model, write
from testbed.object_volume import mounted
from testbed.sources import zero_some
from vllm_worker.startup.models.model_files import gather_models
from vllm_worker.store import rewrites
from vllm_worker.store.audit import ChangedFiles, check_unchanged
from vllm_worker.store.checksum import Checksum
from vllm_worker.store.verify.markers import Markers, known_file, stamp_of

REWRITTEN = f"{SHARDS[0]} was written to while the engine loaded it"


@pytest.fixture
def hosts(machine, hub, fuse):
    """The variables of two hosts on one volume of objects."""
    hub.publish(REPO, tiny_model())
    ours, theirs = machine.root / "ours", machine.root / "theirs"
    with (
        mounted(machine.base, ours, 0, has_times=False),
        mounted(machine.base, theirs, 0, has_times=False),
    ):
        yield [{"BASE_PATH": path, "LOCAL_CACHE_DIR": f"{path}-disk"} for path in (ours, theirs)]


def stored(machine):
    [shard] = machine.volume.glob(f"*/snapshots/*/{SHARDS[0]}")
    return shard


@pytest.mark.parametrize("reader", [0, 1])
def test_no_marker_vouches_for_an_object_that_has_changed_since(machine, hub, hosts, reader):
    machine.resolve(**hosts[0])
    machine.resolve(**hosts[reader])
    zero_some(stored(machine))
    hub.requests.clear()
    assert read(machine.resolve(**hosts[reader]).flags["model"]) == tiny_model()
    assert hub.downloads == {SHARDS[0]: 1}


def test_a_hole_that_two_copies_left_is_found_by_the_worker_that_fetched_it(
    machine, hub, hosts, monkeypatch
):
    rename, torn = Path.replace, []

    def copy_beside_another(source, target):
        rename(source, target)
        if target.name == SHARDS[0] and target.is_relative_to(hosts[0]["BASE_PATH"]) and not torn:
            torn.append(zero_some(stored(machine)))

    monkeypatch.setattr(Path, "replace", copy_beside_another)
    assert read(machine.resolve(**hosts[0]).flags["model"]) == tiny_model()
    assert hub.downloads[SHARDS[0]] == 2


def test_a_copy_between_hashing_and_loading_is_noticed(machine, hosts):
    ours = machine.resolve(**hosts[0])
    machine.resolve(**hosts[1])
    check_unchanged(ours.sightings)
    stored(machine).unlink()
    machine.resolve(**hosts[1])
    with pytest.raises(ChangedFiles, match=REWRITTEN):
        check_unchanged(ours.sightings)
    check_unchanged(machine.resolve(**hosts[0]).sightings)


def test_a_copy_is_noticed_by_a_reader_that_begins_or_ends_during_it(hosts, monkeypatch):
    ours, theirs = (host["BASE_PATH"] for host in hosts)
    write(theirs, {"shard": b"whole", "private": b"whole"})
    before, during = rewrites.sight(ours / "shard"), []
    monkeypatch.setattr(Path, "replace", lambda *_: during.append(rewrites.sight(ours / "shard")))
    rewrites.move_into_place(theirs / "private", theirs / "shard")
    assert before != during[0] != rewrites.sight(ours / "shard")


def test_an_object_on_a_mount_that_takes_no_marker_gets_none_on_local_disk(machine, hosts):
    path = write(hosts[0]["BASE_PATH"], {"shard": b"whole"}) / "shard"
    file, markers = known_file(path, Checksum("md5", "0"), None, "blob"), Markers(machine.local)
    markers.note(file, stamp_of(path), is_sound=True)
    assert markers.recall(file, stamp_of(path)) is None


def test_a_shard_that_is_rewritten_while_later_ones_arrive_is_noticed(machine, hub, monkeypatch):
    hub.publish(REPO, tiny_model())
    link, early = os.symlink, []

    def link_and_rewrite(target, path, *rest, **options):
        link(target, path, *rest, **options)
        if str(target).endswith(SHARDS[0]):
            os.utime(target, (1, 1))

    monkeypatch.setattr(os, "symlink", link_and_rewrite)
    with mock.patch.dict(os.environ):
        models, _ = gather_models(
            machine.settings(),
            machine.facts,
            lambda: None,
            gpus=(),
            on_pace=lambda _: None,
            on_arriving=early.append,
        )
    assert early
    with pytest.raises(ChangedFiles, match=REWRITTEN):
        check_unchanged(models.sightings)


def test_a_write_that_keeps_the_time_is_noticed_and_new_permissions_are_not(machine, hub):
    hub.publish(REPO, tiny_model())
    machine.resolve()
    sightings = machine.resolve().sightings
    stored(machine).chmod(0o640)
    check_unchanged(sightings)
    zero_some(stored(machine))
    with pytest.raises(ChangedFiles, match=REWRITTEN):
        check_unchanged(sightings)


def test_in_a_users_folder_a_new_save_counts_and_a_log_does_not(machine):
    folder = write(machine.root / "run", tiny_model() | {"log.txt": b"1", "state.json": b"{}"})
    sightings = machine.resolve(MODEL_NAME=folder).sightings
    write(folder, {"log.txt": b"1 2", "state.json": as_json(step=2)})
    check_unchanged(sightings)
    write(folder, {SHARDS[0]: tiny_model(1)[SHARDS[0]]})
    with pytest.raises(ChangedFiles, match=REWRITTEN):
        check_unchanged(sightings)
