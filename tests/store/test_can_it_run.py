"""Models that this installation or these GPUs cannot run are refused before their weights come."""

import dataclasses

import pytest

from testbed.made_up_models import REPO, SHARDS, as_json, config, tiny_model, write
from vllm_worker.engine.device import Gpu
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.startup.models.model_files import resolve_models

SHARD = 2 * 2**20
BITSANDBYTES = config(quantization_config={"quant_method": "bitsandbytes"})


def model(dtype):
    header = as_json(weight={"dtype": dtype, "shape": [1], "data_offsets": [0, SHARD]})
    shard = len(header).to_bytes(8, "little") + header + bytes(SHARD)
    shards = {name: shard[:-1] + bytes([number]) for number, name in enumerate(SHARDS)}
    return tiny_model() | shards | {"config.json": config(torch_dtype="bfloat16")}


def resolve(machine, gpu_bytes, **variables):
    gpus = [Gpu("Small", (8, 9), int(gpu_bytes))]
    return resolve_models(machine.settings(**variables), machine.facts, gpus=gpus)


def test_weights_far_too_large_are_refused_on_the_listing_alone(machine, hub):
    hub.publish(REPO, model("BF16"))
    with pytest.raises(WorkerError, match="model_too_large"):
        resolve(machine, SHARD / 2)
    assert not hub.downloads.keys() & SHARDS


@pytest.mark.parametrize("place", ["hub", "folder", "bucket"])
def test_in_a_close_case_a_header_tells_what_the_config_may_get_wrong(machine, hub, request, place):
    def name_of(dtype):
        if place == "folder":
            return write(machine.root / dtype, model(dtype))
        if place == "bucket":
            request.getfixturevalue("s3").upload(f"close/{dtype}", model(dtype))
            return f"s3://models/close/{dtype}"
        hub.publish(f"acme/{dtype}", model(dtype))
        return f"acme/{dtype}"

    with pytest.raises(WorkerError, match="model_too_large"):
        resolve(machine, 1.3 * SHARD, MODEL_NAME=name_of("BF16"))
    assert not list(machine.volume.rglob("*.safetensors"))
    assert len(resolve(machine, 1.3 * SHARD, MODEL_NAME=name_of("F32")).weight_files) == 2


def test_the_owners_share_of_the_gpu_counts(machine, hub):
    hub.publish(REPO, model("BF16"))
    with pytest.raises(WorkerError, match="raise GPU_MEMORY_UTILIZATION"):
        resolve(machine, 4 * SHARD, GPU_MEMORY_UTILIZATION=0.2)
    assert resolve(machine, 4 * SHARD).weight_files


@pytest.mark.parametrize(
    ("files", "variables"),
    [
        ({"config.json": BITSANDBYTES}, {}),
        ({}, {"QUANTIZATION": "bitsandbytes"}),
        ({}, {"LOAD_FORMAT": "bitsandbytes"}),
    ],
)
def test_bitsandbytes_without_its_plugin_names_the_package(machine, hub, files, variables):
    hub.publish(REPO, tiny_model() | files)
    error = machine.refusal(**variables)
    assert (error.code, error.blame) == ("package_missing", Blame.DEPLOYMENT)
    assert "pip install vllm-bnb-plugin" in error.hint
    assert not hub.downloads.keys() & SHARDS

    flags = machine.facts.flags
    with_plugin = dataclasses.replace(flags["quantization"], choices=("bitsandbytes",))
    machine.facts = dataclasses.replace(machine.facts, flags={**flags, "quantization": with_plugin})
    assert machine.resolve(**variables).weight_files
