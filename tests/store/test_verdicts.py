"""`doctor` and the start agree on models that the engine could not load, of whatever family."""

import json

import pytest

from testbed.made_up_models import INDEX, REPO, SHARDS, as_json, config, tensors, tiny_model, write
from vllm_worker.cli import main

SIZES = {"hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 1, "vocab_size": 8}
BODY = {"model.embed_tokens.weight": [8, 4], "model.layers.0.mlp.down_proj.weight": [4, 6]}
HEAD = {"lm_head.weight": [8, 4]}
GRANITE = {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}


def model(second=HEAD, listed=None, **changes):
    homes = dict.fromkeys(BODY, SHARDS[0]) | dict.fromkeys(listed or second, SHARDS[1])
    return tiny_model() | {
        "config.json": config(**GRANITE | SIZES | {"tie_word_embeddings": False} | changes),
        INDEX: as_json(weight_map=homes),
        SHARDS[0]: tensors(BODY),
        SHARDS[1]: tensors(second),
    }


def quantised(method, **more):
    return model(quantization_config={"quant_method": method, **more})


NORM = {"model.norm.weight": [4]}
REFUSED = {
    "no head": (model(NORM), {}, "the weights have no lm_head"),
    "untied by an override": (
        model(NORM, tie_word_embeddings=True),
        {"HF_OVERRIDES": '{"tie_word_embeddings": false}'},
        "the weights have no lm_head",
    ),
    "another width": (model(hidden_size=5), {}, "has 4 for hidden_size"),
    "exl2": (quantised("exl2"), {}, "quantised with exl2"),
    "exl2 called awq": (quantised("exl2"), {"QUANTIZATION": "awq"}, "quantised with exl2"),
    "in the text config": (
        model(text_config={"quantization_config": {"quant_method": "hqq"}}),
        {},
        "quantised with hqq",
    ),
    "asked for": (model(), {"QUANTIZATION": "squeezellm"}, "QUANTIZATION is squeezellm"),
}
SERVED = {
    "tied": (model(NORM, tie_word_embeddings=True), {}),
    "pooling": (model(NORM), {"RUNNER": "pooling"}),
    "converted": (model(NORM), {"CONVERT": "embed"}),
    "Sentence Transformers": (model(NORM) | {"modules.json": b"[]"}, {}),
    "a head of another name": (model({"output.weight": [8, 4]}), {}),
    "a head that the index omits": (model(NORM | HEAD, listed=NORM), {}),
    "a width under another key": (model(intermediate_size=2, dense_intermediate_size=6), {}),
    "read by a method of another name": (quantised("auto-round"), {}),
    "another spelling": (quantised("Compressed_Tensors"), {}),
    "ModelOpt": (quantised("modelopt_nvfp4", quant_algo="NVFP4"), {}),
    "a method that tries any": (quantised("bitnet"), {"QUANTIZATION": "humming"}),
}


@pytest.fixture
def doctor(monkeypatch, capsys):
    def verdict(name, variables):
        for variable, value in variables.items():
            monkeypatch.setenv(variable, value)
        main(["doctor", "--json", str(name)])
        return json.loads(capsys.readouterr().out)

    return verdict


@pytest.mark.parametrize("case", REFUSED)
def test_both_refuse(machine, doctor, case):
    files, variables, words = REFUSED[case]
    folder = write(machine.root / "m", files)
    assert words in machine.refusal(MODEL_NAME=folder, **variables).message
    report = doctor(folder, variables)
    assert not report["ok"]
    assert words in json.dumps(report)


@pytest.mark.parametrize("case", SERVED)
def test_both_pass(machine, doctor, case):
    files, variables = SERVED[case]
    folder = write(machine.root / "m", files)
    assert machine.resolve(MODEL_NAME=folder, **variables).weight_files
    assert doctor(folder, variables)["ok"]


def test_an_unknown_method_is_refused_before_the_download(machine, hub, doctor):
    hub.publish(REPO, quantised("exl2"))
    assert machine.refusal().code == "unsupported_architecture"
    assert not doctor(REPO, {})["ok"]
    assert not hub.downloads.keys() & SHARDS
