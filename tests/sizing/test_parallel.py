import pytest

from vllm_worker.sizing import default_tensor_parallel, tensor_parallel_size

QWEN25_72B = {"num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192}
QWEN3_235B = {
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_experts": 128,
}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("gpus", "config", "size"),
    [
        (0, {}, 1),
        (4, {}, 4),
        (8, {"num_attention_heads": 32, "num_key_value_heads": 8}, 8),
        (8, {"num_attention_heads": 32, "num_key_value_heads": 2}, 8),
        (8, {"num_attention_heads": 28, "num_key_value_heads": 4}, 4),
        (3, {"num_attention_heads": 24, "num_key_value_heads": 8}, 2),
        (2, {"num_attention_heads": 9, "num_key_value_heads": 3}, 1),
        (8, {"n_head": 12}, 6),
        (4, {"num_attention_heads": 16, "text_config": {"num_attention_heads": 14}}, 2),
    ],
)
def test_as_many_gpus_are_used_as_the_heads_allow(gpus, config, size):
    assert default_tensor_parallel(gpus, config) == size


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "awq", "group_size": 128},
        {"quant_method": "awq", "q_group_size": 128},
        {"config_groups": {"group_0": {"weights": {"group_size": 128}}}},
        {"config_groups": {"group_0": {"weights": {"block_structure": [128, 128]}}}},
        BLOCKS,
    ],
)
@pytest.mark.parametrize(("width", "size"), [(29568, 1), (29440, 2), (29696, 8)])
def test_no_gpu_gets_part_of_a_quantisation_group(quantization, width, size):
    plain = QWEN25_72B | {"intermediate_size": width}
    assert default_tensor_parallel(8, plain) == 8
    assert default_tensor_parallel(8, plain | {"quantization_config": quantization}) == size
    nested = {"text_config": plain, "quantization_config": quantization}
    assert default_tensor_parallel(8, nested) == size


def test_one_scale_for_a_whole_row_is_no_limit():
    config = QWEN25_72B | {"intermediate_size": 29568, "quantization_config": {"group_size": -1}}
    assert default_tensor_parallel(8, config) == 8


def test_the_experts_width_counts_unless_each_gpu_gets_whole_experts():
    config = QWEN3_235B | {"quantization_config": BLOCKS}
    assert tensor_parallel_size({}, 8, config) == 4
    assert tensor_parallel_size({"enable_expert_parallel": True}, 8, config) == 8


def test_the_heads_of_recurrent_layers_count():
    assert default_tensor_parallel(3, {"num_attention_heads": 24, "linear_num_key_heads": 16}) == 2


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ({"tensor_parallel_size": 1}, 1),
        ({"pipeline_parallel_size": 2}, 2),
        ({"data_parallel_size": 8}, 1),
        ({"nnodes": 2}, 8),
    ],
)
def test_the_owners_other_sizes_come_first(flags, size):
    assert tensor_parallel_size(flags, 4, QWEN25_72B) == size
