"""The three reports that the store exists for, each ending in text from real vLLM."""

import json
from pathlib import Path

import pytest

from testbed.harness import HANDLER, MODEL, native_text
from testbed.made_up_models import as_json, cache, write
from testbed.real_models import model_files, small_model
from testbed.sources import BUCKET
from tests.support import COMMAND, has_awq_kernel, with_mounts

pytestmark = pytest.mark.engine

JOB = {"prompt": "The capital of France is", "sampling_params": {"temperature": 0, "max_tokens": 8}}
RUN = (*HANDLER, "--test_input", json.dumps({"input": JOB}))
CONFIG_CODE = b"""
from transformers import LlamaConfig

class FoldedConfig(LlamaConfig):
    model_type = "folded"

    def __init__(self, half_depth=1, **fields):
        super().__init__(**{**fields, "num_hidden_layers": 2 * half_depth})
        self.half_depth = half_depth
"""


@pytest.fixture(scope="module")
def real_files() -> dict[str, Path]:
    return model_files()


def contents(files, *left_out):
    return {name: path.read_bytes() for name, path in files.items() if name not in left_out}


def edited_config(files, **changes):
    return as_json(json.loads(files["config.json"].read_bytes()) | changes)


def assert_answered(result):
    assert result.returncode == 0, result.stderr[-6000:]
    assert "Paris" in result.stdout


def test_read_only_volume_fetches_only_the_missing_tokenizer(machine, hub, real_files):
    commit = hub.publish(MODEL, real_files)
    missing = {"tokenizer.json", "vocab.json", "merges.txt"}
    cache(machine.volume, commit, contents(real_files, *missing), ref=None, repo=MODEL.lower())
    result = machine.run(
        [*with_mounts(read_only=machine.base), *RUN],
        MODEL_NAME=MODEL,
        HF_HOME=machine.volume,
        HUGGINGFACE_HUB_CACHE=machine.volume,
    )
    assert_answered(result)
    assert hub.downloads == dict.fromkeys(missing, 1)
    assert all(commit in line for line in hub.requests if "/resolve/" in line)


def test_the_bare_local_run_gives_text_behind_a_mirror_that_knows_no_commits(machine, hub):
    hub.publish(MODEL, {path.name: path for path in Path(small_model()).iterdir()})
    hub.by_branch_only = True
    result = machine.run([*HANDLER, "--test_input"], MODEL_NAME="")
    assert result.returncode == 0, result.stderr[-6000:]
    assert native_text(json.loads(result.stdout)["output"]).strip()


@pytest.mark.parametrize("weights", ["awq" if has_awq_kernel() else "unquantised"])
def test_a_read_only_folder_needs_no_revision_no_network_and_no_code_that_vllm_has(
    machine, hub, real_files, weights
):
    from testbed.awq import quantise

    config = edited_config(real_files, auto_map={"AutoConfig": "configuration_gone.Config"})
    folder = write(machine.root / "plain", contents(real_files) | {"config.json": config})
    if weights == "awq":
        quantise(folder)
    result = machine.run(
        [*with_mounts(read_only=folder), *RUN],
        MODEL_NAME=folder,
        DTYPE="bfloat16" if weights == "awq" else "float32",
        TRUST_REMOTE_CODE="true",
    )
    assert_answered(result)
    assert "configuration_gone.py is missing" in result.stderr
    assert hub.requests == []


def test_a_filtered_download_is_completed_from_its_bucket(machine, s3, real_files):
    auto_map = {"AutoConfig": "configuration_folded.FoldedConfig"}
    # Without its code this config has no known type, and the wrong number of layers.
    config = edited_config(
        real_files, model_type="folded", auto_map=auto_map, half_depth=15, num_hidden_layers=1
    )
    s3.upload(
        "folded", real_files | {"config.json": config, "configuration_folded.py": CONFIG_CODE}
    )
    origin, folder = f"tos://{BUCKET}/folded/", machine.root / "folded"
    fetch = [*COMMAND, "fetch", "--model-uri", origin, "--local-dir", machine.root]
    assert machine.run(fetch, DOWNLOADER_ALLOW_FILE_SUFFIX="json, safetensors").returncode == 0
    # Our fetch kept the file. The one in the report did not.
    (folder / "configuration_folded.py").unlink()

    refused = machine.run(RUN, MODEL_NAME=folder, TRUST_REMOTE_CODE="true")
    assert refused.returncode == 1
    assert "configuration_folded.py is missing" in refused.stdout + refused.stderr
    completed = machine.run(
        [*with_mounts(read_only=folder), *RUN],
        MODEL_NAME=folder,
        MODEL_ORIGIN=origin,
        TRUST_REMOTE_CODE="true",
    )
    assert_answered(completed)
