import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.made_up_models import (
    LFS_POINTER,
    REPO,
    SHARDS,
    as_json,
    cache,
    config,
    custom_model,
    read,
    safetensors,
    tiny_model,
    without,
    write,
)
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.startup.models.model_files import open_store
from vllm_worker.store import Folder, Needs, parse_reference
from vllm_worker.store.listing import is_safe_name

AWQ = {"config.json": config(quantization_config={"quant_method": "awq", "bits": 4})}


def test_a_quantised_folder_needs_no_revision_and_no_network(machine, hub):
    folder = write(machine.root / "awq", tiny_model() | AWQ)
    for asked in ("", "awq", "awq_marlin"):
        models = machine.resolve(MODEL_NAME=folder, MODEL_REVISION="main", QUANTIZATION=asked)
        assert read(models.flags["model"]) == read(folder) == tiny_model() | AWQ
        assert models.flags["revision"] is None
    assert hub.requests == []


@pytest.mark.parametrize(("extra", "stored"), [(AWQ, "with awq"), ({}, "not quantised")])
def test_a_contradicting_quantization_is_named(machine, extra, stored):
    folder = write(machine.root / "m", tiny_model() | extra)
    error = machine.refusal(MODEL_NAME=folder, QUANTIZATION="gptq")
    assert error.code == "quantization_mismatch"
    assert stored in error.message
    assert "QUANTIZATION is gptq" in error.message


def test_identity_survives_copying_but_not_fine_tuning(machine):
    first = write(machine.root / "a/m", tiny_model(shard_size=2**21))
    copied = shutil.copytree(first, machine.root / "b/m", copy_function=shutil.copy)
    write(copied, {"README.md": b"notes"})
    tuned = write(machine.root / "c/m", tiny_model(1, shard_size=2**21))
    a = machine.resolve(MODEL_NAME=first)
    shutil.rmtree(machine.local)  # as on another machine
    b, c = (machine.resolve(MODEL_NAME=folder) for folder in (copied, tuned))
    assert (a.identity, a.flags["model"]) == (b.identity, b.flags["model"])
    assert c.identity != a.identity


def twin_runs(machine, count=2):
    """Folders of one name, which differ in one byte that the fingerprint does not sample."""
    runs, files = {}, tiny_model(shard_size=2**21)
    for number in range(count):
        shard = bytearray(files[SHARDS[0]])
        shard[100_000] = number
        content = files | {SHARDS[0]: bytes(shard)}
        runs[write(machine.root / f"run-{number}/merged", content)] = content
    return runs


def test_folders_with_one_fingerprint_never_share_a_view_and_each_keeps_its_own(machine):
    runs = twin_runs(machine)
    found = [machine.resolve(MODEL_NAME=folder) for folder in runs]
    assert found[0].identity == found[1].identity
    views = [models.flags["model"] for models in found]
    assert list(map(read, views)) == list(runs.values())
    assert [machine.resolve(MODEL_NAME=f).flags["model"] for f in reversed(runs)] == views[::-1]


def test_workers_that_start_at_once_never_share_a_view(machine):
    runs, store = twin_runs(machine, 8), open_store(machine.settings())
    together = threading.Barrier(len(runs))

    def view_of(folder):
        prepared = store.prepare(store.survey(Folder(folder), Needs()))
        together.wait()
        return store.present(prepared).path

    with ThreadPoolExecutor(len(runs)) as pool:
        views = list(pool.map(view_of, runs))
    assert list(map(read, views)) == list(runs.values())


def test_a_folder_that_was_moved_keeps_its_view(machine):
    folder = write(machine.root / "a/m", tiny_model())
    view = machine.resolve(MODEL_NAME=folder).flags["model"]
    moved = folder.parent.rename(machine.root / "b") / "m"
    assert machine.resolve(MODEL_NAME=moved).flags["model"] == view
    assert read(view) == tiny_model()


@pytest.mark.parametrize("typed", ["{root}/models/lama-3", "./models/lama-3", "models/lama-3"])
def test_a_mistyped_path_is_reported_as_a_path(machine, hub, monkeypatch, typed):
    folder = write(machine.root / "models/llama-3", tiny_model())
    monkeypatch.chdir(machine.root)
    error = machine.refusal(MODEL_NAME=typed.format(root=machine.root))
    assert error.code == "model_path_not_found"
    assert f"Did you mean {folder}?" in error.hint
    assert hub.requests == []


def test_the_parent_of_a_model_points_to_the_model(machine):
    folder = write(machine.root / "models/llama-3", tiny_model())
    assert str(folder) in machine.refusal(MODEL_NAME=folder.parent).hint


def test_missing_code_is_refused_with_the_file_and_the_fix(machine):
    short = {n: c for n, c in custom_model().items() if not n.endswith(".py")}
    error = machine.refusal(MODEL_NAME=write(machine.root / "m", short), TRUST_REMOTE_CODE="true")
    assert (error.code, error.blame) == ("model_incomplete", Blame.DEPLOYMENT)
    assert "configuration_odd.py is missing" in error.message
    assert "download filter" in error.message
    assert "modeling_odd.py" not in error.message
    assert "MODEL_ORIGIN" in error.hint


def test_a_short_folder_is_completed_from_its_origin_and_left_untouched(machine, hub):
    hub.publish(REPO, custom_model())
    short = without(custom_model(), "configuration_odd.py", "helper.py")
    variables = {"MODEL_NAME": write(machine.root / "m", short), "TRUST_REMOTE_CODE": "true"}
    models = machine.resolve(MODEL_ORIGIN=REPO, **variables)
    assert read(models.flags["model"]) == custom_model()
    assert read(machine.root / "m") == short
    assert set(hub.downloads) == {"configuration_odd.py", "helper.py"}
    hub.requests.clear()
    whole = write(machine.root / "other/m", custom_model())
    for again in (variables, {**variables, "MODEL_NAME": whole}):
        shutil.rmtree(machine.local)  # as on another machine
        assert machine.resolve(MODEL_ORIGIN=REPO, **again).flags["model"] == models.flags["model"]
    assert hub.requests == []


def test_an_origin_lends_a_fine_tune_its_code_but_never_its_weights(machine, hub):
    hub.publish(REPO, custom_model() | {"consolidated.safetensors": safetensors()})
    tuned = custom_model() | {name: tiny_model(1)[name] for name in SHARDS}
    variables = {"MODEL_ORIGIN": REPO, "TRUST_REMOTE_CODE": "true"}
    no_code = write(machine.root / "a", without(tuned, "helper.py"))
    assert read(machine.resolve(MODEL_NAME=no_code, **variables).flags["model"]) == tuned
    no_shard = write(machine.root / "b", without(tuned, SHARDS[0]))
    assert machine.refusal(MODEL_NAME=no_shard, **variables).code == "origin_mismatch"


def test_lfs_pointers_in_a_folder_are_replaced_from_the_origin(machine, hub):
    hub.publish(REPO, tiny_model())
    folder = write(machine.root / "m", tiny_model() | {SHARDS[0]: LFS_POINTER})
    assert "git lfs pull" in machine.refusal(MODEL_NAME=folder).hint
    models = machine.resolve(MODEL_NAME=folder, MODEL_ORIGIN=REPO)
    assert read(models.flags["model"]) == tiny_model()


def test_a_path_into_a_hub_cache_knows_its_origin(machine, hub):
    commit = hub.publish(REPO, tiny_model())
    snapshot = cache(machine.volume, commit, without(tiny_model(), "tokenizer.json"))
    assert read(machine.resolve(MODEL_NAME=snapshot).flags["model"]) == tiny_model()


def test_a_built_in_architecture_starts_without_its_missing_code(machine, caplog):
    files = tiny_model() | {"config.json": config(auto_map={"AutoConfig": "gone.Config"})}
    folder = write(machine.root / "m", files)
    assert read(machine.resolve(MODEL_NAME=folder).flags["model"]) == files
    assert "gone.py" not in caplog.text
    models = machine.resolve(MODEL_NAME=folder, TRUST_REMOTE_CODE="true")
    assert "auto_map" not in json.loads(read(models.flags["model"])["config.json"])
    assert "gone.py" in caplog.text
    assert read(folder) == files


def test_remote_code_is_never_trusted_unasked(machine, hub):
    hub.publish(REPO, custom_model())
    error = machine.refusal()
    assert (error.code, error.blame) == ("remote_code_not_trusted", Blame.DEPLOYMENT)
    assert not set(SHARDS) & set(hub.downloads)


def test_code_in_another_repo_comes_through_the_store(machine, hub):
    hub.publish("acme/code", custom_model())
    auto_map = {"AutoConfig": "acme/code--configuration_odd.Odd"}
    files = tiny_model() | {"config.json": config(model_type="odd", auto_map=auto_map)}
    variables = {"MODEL_NAME": write(machine.root / "m", files), "TRUST_REMOTE_CODE": "true"}
    view = read(machine.resolve(**variables).flags["model"])
    assert json.loads(view["config.json"])["auto_map"] == {"AutoConfig": "configuration_odd.Odd"}
    assert {"configuration_odd.py", "helper.py"} <= view.keys()
    assert all(name.endswith(".py") for name in hub.downloads)
    hub.requests.clear()
    machine.resolve(**variables)
    assert hub.requests == []


def test_an_adapter_given_as_the_model_is_recognised(machine):
    files = {"adapter_config.json": as_json(r=8), "adapter_model.safetensors": safetensors()}
    assert machine.refusal(MODEL_NAME=write(machine.root / "m", files)).code == "model_is_adapter"


NAMES = st.lists(st.sampled_from(["..", ".", "/", "a", "s3://", "\\", "\0", "~", "é", "--", " "]))


@settings(derandomize=True, deadline=None)
@given(NAMES.map("".join) | st.text())
def test_any_name_is_refused_or_makes_one_safe_path_segment(text):
    try:
        reference = parse_reference(text)
    except WorkerError as error:
        assert error.blame is Blame.DEPLOYMENT
    else:
        assert "/" not in reference.name
        assert isinstance(reference, Folder) or is_safe_name(reference.name)
