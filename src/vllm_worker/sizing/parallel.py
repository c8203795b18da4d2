"""Chooses the tensor-parallel size: the number of GPUs that a model is split across."""

from vllm_worker.sizing.config import (
    Config,
    Flags,
    count,
    expert_count,
    quantization,
    section,
    text_model,
)
from vllm_worker.vllm_facts.flag_names import FlagName

_HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_KV_HEAD_KEYS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads")
_RECURRENT_HEAD_KEYS = ("linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads")


def tensor_parallel_size(flags: Flags, gpus_on_node: int, config: Config) -> int:
    if FlagName.TENSOR_PARALLEL_SIZE in flags:
        return int(flags[FlagName.TENSOR_PARALLEL_SIZE])
    stages = flags.get(FlagName.PIPELINE_PARALLEL_SIZE, 1)
    replicas = flags.get(FlagName.DATA_PARALLEL_SIZE, 1)
    gpus = gpus_on_node * flags.get(FlagName.NNODES, 1) // (stages * replicas)
    return default_tensor_parallel(
        gpus, config, whole_experts=flags.get(FlagName.ENABLE_EXPERT_PARALLEL)
    )


def default_tensor_parallel(gpus: int, config: Config, *, whole_experts: bool | None = None) -> int:
    """Returns the largest number of GPUs, up to `gpus`, that the model divides evenly among.

    If the config does not give the model's sizes, all the GPUs are used.
    """
    text = text_model(config)
    kv_heads = count(text, *_KV_HEAD_KEYS)
    heads = [count(text, *_HEAD_KEYS), *(count(text, key) for key in _RECURRENT_HEAD_KEYS)]
    widths, groups = _split_widths(config, bool(whole_experts)), _group_sizes(config)
    for size in range(gpus, 1, -1):
        if (
            all(number % size == 0 for number in heads)
            # Key-value heads are split when there are enough, and copied when there are not.
            and (kv_heads % size == 0 or size % kv_heads == 0)
            and all(width % size == 0 for width in widths)
            # A layer whose width is not a multiple of the group size was left unquantised.
            and all(w % (size * g) == 0 for w in widths for g in groups if w % g == 0)
        ):
            return size
    return 1


def _split_widths(config: Config, whole_experts: bool) -> list[int]:
    """Returns the widths of the layers that are sliced across the GPUs."""
    text = text_model(config)
    head_size = count(text, "v_head_dim", "head_dim")
    widths = [count(text, *_HEAD_KEYS) * head_size or count(text, "hidden_size")]
    dense = count(text, "intermediate_size")
    if not expert_count(config):
        return [*widths, dense]
    expert = count(text, "moe_intermediate_size")
    if expert and (text.get("first_k_dense_replace") or text.get("mlp_only_layers")):
        widths.append(dense)
    widths.append(count(text, "shared_expert_intermediate_size"))
    widths.append(expert * count(text, "n_shared_experts"))
    return widths if whole_experts else [*widths, expert or dense]


def _group_sizes(config: Config) -> set[int]:
    """Returns how many quantised weights share one scale. A slice must not cut such a group."""
    stored = quantization(config)
    groups = section(stored, "config_groups")
    sizes: list[object] = []
    for scheme in (stored, *(section(section(groups, name), "weights") for name in groups)):
        block = scheme.get("weight_block_size") or scheme.get("block_structure")
        sizes += block if isinstance(block, list) else []
        sizes.append(count(scheme, "group_size", "q_group_size"))
    return {size for size in sizes if isinstance(size, int) and size > 0}
