import errno
import json
import os
from pathlib import Path

import pytest

from testbed.made_up_models import (
    INDEX,
    LFS_POINTER,
    REPO,
    SHARDS,
    cache,
    config,
    read,
    safetensors,
    tiny_model,
    without,
)
from testbed.real_models import write_adapter
from tests.support import COMMAND, with_mounts
from vllm_worker.errors import Blame

MISTRAL = {"params.json": b"{}", "tekken.json": b"{}", "consolidated.safetensors": safetensors()}


def on_shard(action):
    return lambda request: request.path.endswith(SHARDS[0]) and action(request)


def test_one_weight_format_is_fetched_and_subfolders_are_kept(machine, hub):
    wanted = tiny_model() | {"1_Pooling/config.json": b"{}", "sparse_linear.pt": b"\x80"}
    others = ["pytorch_model.bin", "onnx/model.onnx", "original/consolidated.00.pth", "README.md"]
    others += ["model.gguf", "optimizer.pt", "model.safetensors", "../escape.json"]
    hub.publish(REPO, wanted | dict.fromkeys(others, b"other"))
    models = machine.resolve()
    assert read(models.flags["model"]) == wanted
    assert hub.downloads == dict.fromkeys(wanted, 1)
    assert not list(machine.root.rglob("escape.json"))


@pytest.mark.parametrize(
    ("load_format", "weights"),
    [("auto", ["consolidated.safetensors"]), ("hf", SHARDS), ("pt", ["model.pt"])],
)
def test_load_format_chooses_the_weights(machine, hub, load_format, weights):
    hub.publish(REPO, tiny_model() | MISTRAL | {"model.pt": b"\x80"})
    models = machine.resolve(LOAD_FORMAT=load_format)
    assert [path.name for path in models.weight_files] == weights
    assert sorted(n for n in hub.downloads if n.endswith((".safetensors", ".pt"))) == weights


def test_a_format_already_on_disk_is_completed_rather_than_replaced(machine, hub):
    commit = hub.publish(REPO, tiny_model() | MISTRAL)
    cache(machine.volume, commit, without(tiny_model(), SHARDS[1], INDEX))
    assert [path.name for path in machine.resolve().weight_files] == SHARDS
    assert "consolidated.safetensors" not in hub.downloads


def test_huggingface_hub_and_the_store_read_each_others_caches(machine, hub):
    from huggingface_hub import scan_cache_dir, snapshot_download

    hub.publish(REPO, tiny_model())
    machine.resolve()
    theirs = snapshot_download(REPO, cache_dir=machine.volume, local_files_only=True)
    assert read(theirs) == tiny_model()
    assert scan_cache_dir(machine.volume).warnings == []
    hub.publish("acme/other", tiny_model(1))
    snapshot_download("acme/other", cache_dir=machine.volume, endpoint=hub.url)
    hub.requests.clear()
    assert read(machine.resolve(MODEL_NAME="acme/other").flags["model"]) == tiny_model(1)
    assert hub.requests == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda blob: blob.unlink(),
        lambda blob: os.truncate(blob, 1000),
        lambda blob: blob.write_bytes(LFS_POINTER),
        lambda blob: blob.write_bytes(bytes(blob.stat().st_size)),
    ],
)
def test_damage_is_repaired_in_place_by_fetching_that_file(machine, hub, damage):
    hub.publish(REPO, tiny_model())
    shard = machine.resolve(BASE_PATH=machine.root / "unmounted").weight_files[0]
    damage(shard.resolve())
    hub.requests.clear()
    assert machine.resolve().weight_files[0] == shard
    assert shard.read_bytes() == tiny_model()[SHARDS[0]]
    assert hub.downloads == {SHARDS[0]: 1}


def test_on_download_comes_once_between_the_checks_and_the_bulk(machine, hub):
    hub.publish(REPO, tiny_model())
    calls = []
    for _ in range(2):
        machine.resolve(lambda: calls.append(set(hub.downloads)))
    assert calls == [set(without(tiny_model(), *SHARDS))]


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"config.json": config(), "a.Q4.gguf": b"GGUF"}, "gguf_unsupported"),
        (without(tiny_model(), "tokenizer.json"), "model_incomplete"),
        (without(tiny_model(), SHARDS[1]), "model_incomplete"),
        (tiny_model() | {"config.json": b"{"}, "model_incomplete"),
    ],
)
def test_an_unusable_repo_is_refused_before_its_weights_are_fetched(machine, hub, files, code):
    hub.publish(REPO, files)
    error = machine.refusal()
    assert (error.code, error.blame) == (code, Blame.DEPLOYMENT)
    assert all(name.endswith(".json") for name in hub.downloads)
    assert code != "gguf_unsupported" or not hub.downloads


def test_each_refusal_has_its_own_error(machine, hub):
    hub.publish(REPO, tiny_model())
    token = {"HF_TOKEN": "hf_not_a_real_token"}
    errors = [
        machine.refusal(MODEL_NAME="acme/secret"),
        machine.refusal(MODEL_NAME="acme/absent", **token),
        machine.refusal(MODEL_REVISION="v9"),
    ]
    for intercept in (
        lambda r: "/resolve/" in r.path and r.reply(403, X_Error_Code="GatedRepo"),
        lambda r: r.reply(401),
        lambda r: r.reply(429, Retry_After="0"),
        lambda r: r.reply(503),
    ):
        hub.intercept = intercept
        errors.append(machine.refusal(MODEL_REFRESH="true", **token))
    assert [(error.code, error.blame) for error in errors] == [
        ("model_private", Blame.DEPLOYMENT),
        ("model_not_found", Blame.DEPLOYMENT),
        ("revision_not_found", Blame.DEPLOYMENT),
        ("model_gated", Blame.DEPLOYMENT),
        ("hub_token_invalid", Blame.DEPLOYMENT),
        ("hub_rate_limited", Blame.HOST),
        ("hub_unreachable", Blame.HOST),
    ]
    assert not [error for error in errors if token["HF_TOKEN"] in str(error)]


def test_a_broken_connection_is_resumed_where_it_broke(machine, hub):
    files = tiny_model(shard_size=3 * 2**20)
    hub.publish(REPO, files)
    ranges = []

    def cut_once(request):
        ranges.append(request.headers["Range"])
        request.close_connection = True
        whole = files[SHARDS[0]]
        return len(ranges) == 1 and request.reply(200, whole[: 2**21], len(whole))

    hub.intercept = on_shard(cut_once)
    assert read(machine.resolve().flags["model"]) == files
    assert ranges == [None, f"bytes={2**21}-"]


def test_a_wrong_checksum_is_retried_within_bounds_and_never_published(machine, hub):
    hub.publish(REPO, tiny_model())
    hub.intercept = on_shard(lambda request: request.reply(200, safetensors("other")))
    error = machine.refusal()
    assert (error.code, error.blame) == ("download_corrupt", Blame.HOST)
    assert hub.downloads[SHARDS[0]] == 3
    assert safetensors("other") not in read(machine.volume).values()


def test_the_token_does_not_follow_a_redirect_to_another_origin(machine, hub):
    with type(hub)() as cdn:
        hub.publish(REPO, tiny_model())
        cdn.publish(REPO, tiny_model())
        seen = []
        cdn.intercept = lambda request: seen.append(request.headers["Authorization"])
        hub.intercept = on_shard(
            lambda request: request.reply(302, Location=cdn.url + request.path)
        )
        assert read(machine.resolve(HF_TOKEN="hf_not_a_real_token").flags["model"]) == tiny_model()
    assert seen == [None]


def test_tokenizers_adapters_and_drafts_go_through_the_store(machine, hub):
    files = write_adapter(machine.root / "upload")
    adapter = {name: path.read_bytes() for name, path in files.items()}
    draft = {"config.json": config(), "model.safetensors": safetensors(2)}
    hub.publish(REPO, without(tiny_model(), "tokenizer.json"), branch="v2")
    hub.publish("acme/words", tiny_model(3))
    hub.publish("acme/lora", adapter | {"adapter_model.bin": b"other"})
    hub.publish("acme/eagle", draft, branch="d1")
    speculation = {"model": "acme/eagle", "revision": "d1", "num_speculative_tokens": 2}
    flags = machine.resolve(
        MODEL_REVISION="v2",
        TOKENIZER_NAME="acme/words",
        LORA_MODULES=json.dumps([{"name": "a", "path": "acme/lora"}]),
        SPECULATIVE_CONFIG=json.dumps(speculation),
    ).flags
    assert read(flags["tokenizer"]) == without(tiny_model(), INDEX, *SHARDS)
    assert read(flags["lora_modules"][0]["path"]) == adapter
    assert read(flags["speculative_config"]["model"]) == draft
    assert "eagle" in flags["speculative_config"]["model"]
    assert "revision" not in flags["speculative_config"]


def test_a_model_that_is_its_own_draft_is_resolved_once(machine, hub):
    hub.publish(REPO, tiny_model())
    speculation = {"model": REPO, "method": "mtp", "num_speculative_tokens": 1}
    flags = machine.resolve(SPECULATIVE_CONFIG=json.dumps(speculation)).flags
    assert flags["speculative_config"] == speculation | {"model": flags["model"]}


def test_an_interrupted_download_without_an_index_is_not_taken_for_whole(machine, hub):
    parts = {"a.safetensors": safetensors(1), "b.safetensors": safetensors(2)}
    hub.publish(REPO, without(tiny_model(), INDEX, *SHARDS) | parts)
    machine.resolve().weight_files[1].unlink()
    assert [path.name for path in machine.resolve().weight_files] == list(parts)


def test_the_tokenizer_follows_the_models_revision(machine, hub):
    hub.publish(REPO, tiny_model())
    hub.publish(REPO, tiny_model() | {"tokenizer.json": b'{"v": 2}'}, branch="v2")
    flags = machine.resolve(MODEL_REVISION="v2", TOKENIZER_NAME=REPO).flags
    assert flags["tokenizer"] is None
    assert read(flags["model"])["tokenizer.json"] == b'{"v": 2}'
    flags = machine.resolve(MODEL_REVISION="v2", TOKENIZER_REVISION="main").flags
    assert read(flags["tokenizer"])["tokenizer.json"] == tiny_model()["tokenizer.json"]


RESOLVE = """if True:
    import os
    from vllm_worker.vllm_facts import facts
    from vllm_worker.startup.models import model_files as models
    from vllm_worker import settings
    known = facts.load_facts()
    print(models.resolve_models(settings.load_settings(os.environ, known), known).weight_files[0])
"""


def test_a_full_volume_falls_back_to_local_disk(machine, hub):
    hub.publish(REPO, tiny_model(shard_size=2**20))
    result = machine.run([*with_mounts(sizes={machine.base: "1m"}), COMMAND[0], "-c", RESOLVE])
    assert result.returncode == 0, result.stderr
    shard = Path(result.stdout.strip())
    assert shard.is_relative_to(machine.local)
    assert shard.read_bytes() == tiny_model(shard_size=2**20)[SHARDS[0]]


def test_local_disk_keeps_a_tenth_free_and_the_error_counts_the_bytes(machine, hub):
    files = tiny_model(shard_size=950 * 1024)
    hub.publish(REPO, files)
    mounts = with_mounts(sizes={machine.base: "1m", machine.local: "2m"})
    result = machine.run([*mounts, COMMAND[0], "-c", RESOLVE])
    assert f"disk_full: {REPO} needs {2 * len(files[SHARDS[0]])} more bytes" in result.stderr
    assert "keeping the 10% free" in result.stderr


@pytest.mark.parametrize("failure", [errno.EDQUOT, errno.EIO])
def test_a_volume_that_fails_in_mid_write_falls_back_to_local_disk(
    machine, hub, monkeypatch, failure
):
    hub.publish(REPO, tiny_model())
    pwrite = os.pwrite

    def fail_on_the_volume(descriptor, data, offset):
        on_volume = Path(f"/dev/fd/{descriptor}").resolve().is_relative_to(machine.volume)
        if on_volume and len(data) > 4096:
            raise OSError(failure, os.strerror(failure))
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", fail_on_the_volume)
    models = machine.resolve()
    assert read(models.flags["model"]) == tiny_model()
    assert all(path.is_relative_to(machine.local) for path in models.weight_files)
    assert not list(machine.volume.rglob("*.incomplete"))
