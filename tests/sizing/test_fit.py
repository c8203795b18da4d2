import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_worker.errors import Blame, WorkerError
from vllm_worker.sizing import Weights, check_fit

HALF, FULL = {"torch_dtype": "bfloat16"}, {"torch_dtype": "float32"}
AWQ = HALF | {"quantization_config": {"quant_method": "awq"}}


def refusal(gb, config=HALF, gpus=(24,), float32_share=None, **flags):
    size = int(gb * 1e9)
    parts = {
        "F32": (size * (float32_share or 0), 4),
        "BF16": (size * (1 - (float32_share or 0)), 2),
    }
    header = {
        dtype: {"dtype": dtype, "shape": [1, int(part / each)], "data_offsets": [0, int(part)]}
        for dtype, (part, each) in parts.items()
    }
    weights = Weights({"file": size}, lambda: {} if float32_share is None else {"file": header})
    try:
        check_fit(weights, config, flags, [gib * 2**30 for gib in gpus], 0.92)
    except WorkerError as error:
        return error
    return None


def test_the_error_has_both_sizes_and_the_ways_out():
    error = refusal(42, gpus=[8])
    assert (error.code, error.blame) == ("model_too_large", Blame.DEPLOYMENT)
    assert "42.0 GB" in error.message
    assert "8.6 GB" in error.message
    for way in ("larger GPUs", "more GPUs", "quantised", "QUANTIZATION=fp8", "CPU_OFFLOAD_GB"):
        assert way in error.hint


@pytest.mark.parametrize(
    ("fits", "too_large", "case"),
    [
        (25, 28, {}),
        (50, 56, {"gpus": [24, 24]}),
        (25, 28, {"gpus": [24, 24], "tensor_parallel_size": 1}),
        (25, 28, {"gpus": [24, 24], "config": HALF | {"num_attention_heads": 9}}),
        (50, 56, {"gpus": [24, 24], "pipeline_parallel_size": 2}),
        (25, 28, {"gpus": [24, 24], "data_parallel_size": 2}),
        (50, 56, {"gpus": [24, 24], "data_parallel_size": 2, "config": HALF | {"num_experts": 8}}),
        (50, 56, {"nnodes": 2}),
        (50, 56, {"config": FULL}),
        (50, 56, {"config": {}}),
        (25, 28, {"config": {"text_config": {"dtype": "bfloat16"}}}),
        (25, 28, {"config": FULL, "dtype": "float32"}),
        (12, 14, {"dtype": "float32"}),
        (50, 56, {"float32_share": 1}),
        (25, 28, {"config": FULL, "float32_share": 0}),
        (50, 56, {"quantization": "fp8"}),
        (100, 112, {"quantization": "bitsandbytes"}),
        (100, 112, {"load_format": "bitsandbytes"}),
        (25, 28, {"config": AWQ, "quantization": "awq"}),
        (45, 52, {"cpu_offload_gb": 20}),
        (50, 56, {"offload_group_size": 4, "offload_num_in_group": 2}),
        (35, 38, {"language_model_only": True}),
        (35, 38, {"limit_mm_per_prompt": {"image": 0}}),
        (35, 38, {"config": HALF | {"talker_config": {}}}),
    ],
)
def test_only_what_cannot_fit_is_refused(fits, too_large, case):
    assert refusal(fits, **case) is None
    assert refusal(too_large, **case).code == "model_too_large"


@pytest.mark.parametrize(
    "case",
    [
        {"gpus": []},
        {"tensor_parallel_size": 16, "distributed_executor_backend": "ray"},
        {"hf_overrides": {"num_hidden_layers": 2}},
        {"config": HALF | {"text_config": {"engram_layer_ids": [1]}}},
    ],
)
def test_what_cannot_be_known_is_left_to_vllm(case):
    assert refusal(1000, **case) is None


def test_gpus_that_the_model_cannot_be_split_across_are_named():
    assert "the 1 left idle" in refusal(42, HALF | {"num_attention_heads": 9}, [24, 24]).hint


KEYS = st.sampled_from(
    [
        "text_config",
        "thinker_config",
        "quantization_config",
        "config_groups",
        "weights",
        "group_size",
        "dtype",
        "weight_block_size",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "intermediate_size",
        "num_experts",
        "moe_intermediate_size",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 256) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=5),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.dictionaries(KEYS, VALUES))
def test_no_config_makes_a_small_model_too_large(config):
    assert refusal(1, config, [24] * 4) is None
