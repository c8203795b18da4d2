"""How many GPUs a model can be split across."""

from collections.abc import Mapping
from typing import Any

from vllm_worker.sizing.config import Config, count, expert_count, quantization, section, text_model
from vllm_worker.vllm_facts.flag_names import FlagName

_HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_KV_HEAD_KEYS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads")
_RECURRENT_HEAD_KEYS = ("linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads")


def tensor_parallel_size(flags: Mapping[str, Any], gpus_on_node: int, config: Config) -> int:
    if FlagName.TENSOR_PARALLEL_SIZE in flags:
        return int(flags[FlagName.TENSOR_PARALLEL_SIZE])
    replicas = flags.get(FlagName.PIPELINE_PARALLEL_SIZE, 1) * flags.get(
        FlagName.DATA_PARALLEL_SIZE, 1
    )
    gpus = gpus_on_node * flags.get(FlagName.NNODES, 1) // replicas
    return default_tensor_parallel(
        gpus, config, whole_experts=flags.get(FlagName.ENABLE_EXPERT_PARALLEL)
    )


def default_tensor_parallel(gpus: int, config: Config, *, whole_experts: bool | None = None) -> int:
    """The most GPUs that share the model evenly; all of them if the config does not say."""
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
            # A layer that is no whole number of groups was left unquantised.
            and all(w % (size * g) == 0 for w in widths for g in groups if w % g == 0)
        ):
            return size
    return 1


def _split_widths(config: Config, whole_experts: bool) -> list[int]:
    """The widths of the layers of which each GPU gets a slice."""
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
    """How many weights share one scale. A GPU's slice must not cut through such a group."""
    stored = quantization(config)
    groups = section(stored, "config_groups")
    sizes: list[Any] = []
    for scheme in (stored, *(section(section(groups, name), "weights") for name in groups)):
        block = scheme.get("weight_block_size") or scheme.get("block_structure")
        sizes += block if isinstance(block, list) else []
        sizes.append(count(scheme, "group_size", "q_group_size"))
    return {size for size in sizes if isinstance(size, int) and size > 0}
