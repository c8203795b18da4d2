"""Rope settings, from the variables to the config that vLLM builds its model from."""

import json

import pytest

from vllm_worker.errors import WorkerError
from vllm_worker.settings import load_settings
from vllm_worker.sizing import check_bounds
from vllm_worker.vllm_facts.facts import load_facts

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
OWN = {"rope_type": "default", "rope_theta": 5e5}
SIZES = {"max_position_embeddings": 1024, "num_hidden_layers": 6}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SIZES}
OLD_LAYOUT, NEW_LAYOUT = LLAMA | {"rope_theta": 5e5}, LLAMA | {"rope_parameters": OWN}
MROPE = OWN | {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
VISION = {"model_type": "qwen3_vl", "text_config": SIZES | {"rope_parameters": MROPE}}
GEMMA = {"model_type": "gemma3_text", **SIZES}  # its thetas are the defaults of its class
ADDED = {"rope_scaling": YARN}
SPELLINGS = [
    {"ROPE_SCALING": YARN},
    {"ROPE_SCALING": OLD_YARN},
    {"HF_OVERRIDES": {"rope_scaling": OLD_YARN}},
    {"HF_OVERRIDES": {"rope_parameters": YARN}},
    {"HF_OVERRIDES": {"text_config": {"rope_scaling": OLD_YARN}}},
]


def flags_of(variables):
    texts = {name: json.dumps(value) for name, value in variables.items()}
    return load_settings({"MODEL_NAME": "org/model", **texts}, load_facts()).flags


@pytest.fixture
def loaded(tmp_path):
    from argparse import Namespace

    from vllm.config import model

    from vllm_worker.engine.patches.rope_settings import keeping_the_models_rope

    def text_config(config, **variables):
        (tmp_path / "config.json").write_text(json.dumps(config))
        flags = flags_of(variables)
        args = Namespace(**{name: flags.get(name) for name in ("hf_overrides", "max_model_len")})
        with keeping_the_models_rope(args):
            assert not args.hf_overrides
            return model.get_config(str(tmp_path), False).get_text_config()

    return text_config


@pytest.mark.parametrize("variables", SPELLINGS)
@pytest.mark.parametrize(("config", "own"), [(OLD_LAYOUT, OWN), (NEW_LAYOUT, OWN), (VISION, MROPE)])
def test_a_scaling_keeps_the_models_own_and_lengthens_the_context(loaded, config, own, variables):
    text = loaded(config, **variables)
    assert text.rope_parameters == own | YARN
    assert text.max_position_embeddings == 4096
    check_bounds(config, flags_of(variables | {"MAX_MODEL_LEN": 4096}), may_be_longer=False)
    with pytest.raises(WorkerError, match="MAX_MODEL_LEN=4096 or less"):
        check_bounds(config, flags_of(variables | {"MAX_MODEL_LEN": 4097}), may_be_longer=False)


@pytest.mark.parametrize(
    ("config", "own"),
    [
        (OLD_LAYOUT | ADDED, OWN),
        (NEW_LAYOUT | ADDED, OWN),
        (VISION | {"text_config": VISION["text_config"] | ADDED}, MROPE),
        (VISION | SIZES | ADDED, MROPE),
    ],
)
def test_a_scaling_added_to_the_models_file_keeps_its_own(loaded, config, own):
    text = loaded(config, MAX_MODEL_LEN=4096)
    assert (text.rope_parameters, text.max_position_embeddings) == (own | YARN, 4096)


@pytest.mark.parametrize("variables", [{"ROPE_THETA": 7e4}, {"HF_OVERRIDES": {"rope_theta": 7e4}}])
def test_a_theta_keeps_the_models_scaling(loaded, variables):
    text = loaded(OLD_LAYOUT | {"rope_scaling": YARN}, **variables)
    assert text.rope_parameters == YARN | {"rope_theta": 7e4}


@pytest.mark.parametrize("scaling", [YARN, {"full_attention": YARN}])
def test_each_kind_of_layer_keeps_its_own_theta(loaded, scaling):
    assert loaded(GEMMA, ROPE_SCALING=scaling).rope_parameters == {
        "full_attention": YARN | {"rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }


@pytest.mark.parametrize("off", [None, {"rope_type": "default"}])
def test_a_scaling_that_is_switched_off_leaves_no_factor(loaded, off):
    scaled = OLD_LAYOUT | {"rope_scaling": OLD_YARN}
    assert loaded(scaled, HF_OVERRIDES={"rope_scaling": off}).rope_parameters == OWN


def test_the_consoles_empty_fields_change_nothing(loaded):
    assert loaded(NEW_LAYOUT, ROPE_THETA=0, ROPE_SCALING={}).rope_parameters == OWN


@pytest.mark.parametrize(
    ("config", "scaling", "words"),
    [
        ({"model_type": "gpt2"}, YARN, "no rotary embedding"),
        (NEW_LAYOUT, {"factor": 2}, "no rope_type"),
        (NEW_LAYOUT, {"rope_type": "linear"}, "factor"),
        (GEMMA, {"global": YARN}, "full_attention"),
    ],
)
def test_a_scaling_that_cannot_take_effect_is_refused(loaded, config, scaling, words):
    with pytest.raises(WorkerError) as caught:
        loaded(config, ROPE_SCALING=scaling)
    assert caught.value.code == "invalid_settings"
    assert words in caught.value.message


def test_vllms_own_config_takes_the_longer_context(tmp_path):
    from vllm.engine.arg_utils import AsyncEngineArgs

    from vllm_worker.engine.async_engine import parse_arguments
    from vllm_worker.engine.patches.rope_settings import keeping_the_models_rope

    (tmp_path / "config.json").write_text(json.dumps(NEW_LAYOUT))
    overrides = json.dumps({"rope_scaling": OLD_YARN, "num_hidden_layers": 1})
    args = parse_arguments([f"--model={tmp_path}", f"--hf-overrides={overrides}"])
    with keeping_the_models_rope(args):
        config = AsyncEngineArgs.from_cli_args(args).create_model_config()
    assert config.hf_text_config.rope_parameters == OWN | YARN
    assert (config.max_model_len, config.hf_config.num_hidden_layers) == (4096, 1)
