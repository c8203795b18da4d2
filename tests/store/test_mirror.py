"""A mirror that serves a repo by its branch, and answers 404 to anything by commit."""

import json

import pytest

from testbed.made_up_models import REPO, SHARDS, cache, read, tiny_model, without
from vllm_worker.errors import Blame


@pytest.fixture
def mirror(hub):
    hub.by_branch_only = True
    return hub


def moving_on(mirror, path_end, files):
    """The branch moves just before the first request for that path is answered."""

    def move(request):
        if request.path.partition("?")[0].endswith(path_end):
            mirror.publish(REPO, files)

    return move


@pytest.mark.parametrize("branch", ["main", "release/v2"])
def test_a_model_is_fetched_by_its_branch_and_cached_by_its_commit(machine, mirror, branch):
    commit = mirror.publish(REPO, tiny_model(), branch=branch)
    models = machine.resolve(MODEL_REVISION=branch)
    assert read(models.flags["model"]) == tiny_model()
    assert models.report["commit"] == commit


def test_files_are_fetched_by_the_branch_when_only_they_are_refused(machine, hub):
    commit = hub.publish(REPO, tiny_model())
    hub.intercept = lambda request: f"/resolve/{commit}/" in request.path and request.reply(404)
    assert read(machine.resolve().flags["model"]) == tiny_model()


def test_a_partial_copy_is_completed_while_the_branch_is_at_its_commit(machine, mirror):
    cache(machine.volume, mirror.publish(REPO, tiny_model()), without(tiny_model(), SHARDS[0]))
    assert read(machine.resolve().flags["model"]) == tiny_model()
    assert mirror.downloads == {SHARDS[0]: 1}


def test_a_partial_copy_of_an_older_commit_is_not_completed_with_newer_files(machine, mirror):
    cache(machine.volume, mirror.publish(REPO, tiny_model()), without(tiny_model(), SHARDS[0]))
    mirror.publish(REPO, tiny_model(1))
    assert read(machine.resolve().flags["model"]) == tiny_model(1)


def test_a_pinned_commit_is_served_only_while_the_branch_is_at_it(machine, mirror):
    old, new = mirror.publish(REPO, tiny_model()), mirror.publish(REPO, tiny_model(1))
    assert machine.refusal(MODEL_REVISION=old).code == "revision_not_found"
    assert read(machine.resolve(MODEL_REVISION=new).flags["model"]) == tiny_model(1)


@pytest.mark.parametrize(
    "newer",
    [tiny_model(1), tiny_model(1, shard_size=5000), {"config.json": b"{}"}],
    ids=["same sizes", "other sizes", "file deleted"],
)
def test_a_branch_that_moves_in_mid_download_never_mixes_two_commits(machine, mirror, newer):
    mirror.publish(REPO, tiny_model())
    mirror.intercept = moving_on(mirror, SHARDS[1], newer)
    error = machine.refusal()
    assert (error.code, error.blame) == ("branch_moved", Blame.HOST)
    assert not {newer.get(name) for name in SHARDS} & set(read(machine.volume).values())

    mirror.intercept = lambda request: False
    mirror.publish(REPO, tiny_model(2))
    assert read(machine.resolve().flags["model"]) == tiny_model(2)


def test_a_branch_that_moves_before_its_tree_is_read_is_filed_under_the_new_commit(machine, mirror):
    newer = mirror.publish(REPO, tiny_model(1))
    mirror.publish(REPO, tiny_model())
    mirror.intercept = moving_on(mirror, "/tree/main", tiny_model(1))
    models = machine.resolve()
    assert (models.report["commit"], read(models.flags["model"])) == (newer, tiny_model(1))


def test_a_listing_without_checksums_cannot_hide_that_the_branch_moved(machine, mirror):
    mirror.publish(REPO, tiny_model())
    tree = [
        {"type": "file", "path": name, "size": len(data), "oid": ""}
        for name, data in tiny_model().items()
    ]
    move = moving_on(mirror, SHARDS[1], tiny_model(1))
    mirror.intercept = lambda request: (
        request.reply(200, json.dumps(tree).encode())
        if "/tree/main" in request.path
        else move(request)
    )
    assert machine.refusal().code == "branch_moved"


def test_a_repo_that_the_mirror_lacks_is_still_not_found(machine, mirror):
    assert machine.refusal(HF_TOKEN="hf_not_a_real_token").code == "model_not_found"


def test_a_plain_folder_is_filled_from_it_too(machine, mirror, tmp_path):
    mirror.publish(REPO, tiny_model())
    result = machine.command("fetch", "--model-uri", REPO, "--local-dir", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert read(tmp_path / "out" / REPO) == tiny_model()
