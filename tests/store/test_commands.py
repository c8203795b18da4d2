import json
import os
from pathlib import Path

import pytest

from testbed.made_up_models import (
    INDEX,
    REPO,
    SHARDS,
    cache,
    read,
    safetensors,
    tiny_model,
    without,
    write,
)
from tests.support import COMMAND, with_mounts
from vllm_worker.cli import main


def doctor(capsys, *arguments):
    status = main(["doctor", "--json", *map(str, arguments)])
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["ok"] else 1)
    return report


def test_doctor_shows_where_each_file_would_come_from_and_changes_nothing(machine, hub):
    cache(machine.volume, hub.publish(REPO, tiny_model()), without(tiny_model(), "tokenizer.json"))
    before = sorted(machine.root.rglob("*"))
    result = machine.run([*with_mounts(read_only=machine.base), *COMMAND, "doctor"])
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 0, result.stderr
    assert f"volume {machine.volume} (read-only)" in lines
    assert {"tokenizer.json download", f"{SHARDS[0]} volume"} <= set(lines)
    assert sorted(machine.root.rglob("*")) == before
    assert not hub.downloads


def test_doctor_counts_the_bytes_of_a_first_start(machine, hub, capsys):
    hub.publish(REPO, tiny_model())
    report = doctor(capsys)
    assert report["ok"]
    assert report["models"][0]["download_bytes"] == sum(map(len, tiny_model().values()))
    assert [c["path"] for c in report["caches"] if c["takes_downloads"]] == [str(machine.volume)]


def test_doctor_gives_the_workers_own_error(machine, capsys):
    folder = write(machine.root / "m", without(tiny_model(), SHARDS[0]))
    report = doctor(capsys, folder)
    assert report["models"][0]["error"] == machine.refusal(MODEL_NAME=folder).to_owners_dict()
    os.environ["MAX_CONCURRENCY"] = "many"
    assert "MAX_CONCURRENCY" in doctor(capsys)["error"]["message"]


@pytest.mark.parametrize(("flags", "place"), [([], "volume"), (["--bake"], "image")])
def test_fetch_fills_its_target_though_another_disk_has_a_copy(machine, hub, flags, place):
    commit = hub.publish(REPO, tiny_model())
    elsewhere = cache(machine.local / "hub", commit, tiny_model())
    assert main(["fetch", *flags]) == 0
    (elsewhere / SHARDS[0]).unlink()
    os.environ["HF_HUB_OFFLINE"] = "1"
    assert set(machine.resolve().report["models"][0]["sources"].values()) == {place}


def test_fetch_leaves_the_folder_that_an_engine_on_another_node_will_name(machine, hub):
    hub.publish(REPO, tiny_model())
    assert main(["fetch"]) == 0
    before = sorted(machine.local.rglob("*"))
    assert Path(machine.resolve().flags["model"]) in before
    assert sorted(machine.local.rglob("*")) == before


def test_a_broken_model_fails_the_bake(machine, hub, capsys):
    hub.publish(REPO, without(tiny_model(), SHARDS[0]))
    assert main(["fetch", "--bake"]) == 1
    assert SHARDS[0] in capsys.readouterr().err


def test_a_folder_is_filled_once_and_never_holds_two_revisions(machine, hub):
    hub.publish(REPO, tiny_model())
    command = ["fetch", "--model-uri", REPO, "--local-dir", str(machine.root / "out")]
    assert main(command) == main(command) == 0
    assert read(machine.root / "out" / REPO) == tiny_model()
    assert set(hub.downloads.values()) == {1}
    second = without(tiny_model(), INDEX, *SHARDS) | {"model.safetensors": safetensors()}
    hub.publish(REPO, second, branch="v2")
    assert main([*command, "--download-extra-config", '{"hf_revision": "v2"}']) == 0
    assert read(machine.root / "out" / REPO) == second
    assert hub.downloads["config.json"] == 1
    os.environ["DOWNLOADER_FORCE_DOWNLOAD"] = "1"
    assert main(command) == 0
    assert hub.downloads["config.json"] == 2


def test_the_filter_chooses_the_weight_format_and_adds_optional_files(machine, hub):
    extra = {"pytorch_model.bin": b"\x80\x02", "README.md": b"hello"}
    hub.publish(REPO, tiny_model() | extra)
    os.environ.update(
        DOWNLOADER_ALLOW_FILE_SUFFIX="bin,md",
        DOWNLOADER_MODEL_NAME="mine",
        DOWNLOADER_LOCAL_DIR=str(machine.root),
    )
    assert main(["fetch", "--model-uri", REPO]) == 0
    assert read(machine.root / "mine") == without(tiny_model(), INDEX, *SHARDS) | extra


def test_a_link_in_the_folder_does_not_lead_a_file_out_of_it(machine, hub):
    hub.publish(REPO, tiny_model() | {"sub/a.json": b"{}"})
    (write(machine.root / REPO, {}) / "sub").symlink_to(write(machine.root / "outside", {}))
    assert main(["fetch", REPO, "--local-dir", str(machine.root)]) == 1
    assert read(machine.root / "outside") == {}


@pytest.mark.parametrize(
    "flags", [["--model-name", "../up"], ["--download-extra-config", '{"threads": 2}']]
)
def test_a_bad_option_is_refused_before_any_request(machine, hub, capsys, flags):
    assert main(["fetch", REPO, "--local-dir", str(machine.root), *flags]) == 1
    assert "fetch_option_invalid" in capsys.readouterr().err
    assert hub.requests == []


def test_doctor_and_fetch_see_the_workers_caches_when_hf_home_is_blank(machine, hub):
    hub.publish(REPO, tiny_model())
    report = json.loads(machine.run([*COMMAND, "doctor", "--json"], HF_HOME="None").stdout)
    assert [cache["path"] for cache in report["caches"] if "None" in cache["path"]] == []
    fetched = machine.run([*COMMAND, "fetch"], HF_HOME="None").stdout.strip()
    assert Path(fetched).is_relative_to(machine.volume)
    assert machine.resolve(HF_HOME="None").weight_files[0].parent == Path(fetched)


@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "DOWNLOAD_DIR"])
def test_fetch_fills_a_named_cache_on_local_disk_beside_a_volume(machine, hub, variable):
    hub.publish(REPO, tiny_model())
    result = machine.command("fetch", **{variable: machine.local / "hub"})
    assert result.returncode == 0, result.stderr
    assert Path(result.stdout.strip()).is_relative_to(machine.local / "hub")
