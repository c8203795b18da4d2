"""Classifies a model's layers as full attention, sliding-window attention or recurrent."""

from vllm_worker.sizing.config import Config, count, section

FULL, SLIDING, STATE, NONE = "full", "sliding", "state", "none"
_MOST_LAYERS = 1000
_SIZES_OF_ATTENTION = ("num_key_value_heads", "head_dim", "v_head_dim")

_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "*"), FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), SLIDING),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), STATE),
    **dict.fromkeys(("mlp", "moe", "-", "E"), NONE),
}
_LLAMA = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_GEMMA |= {"num_hidden_layers": 26, "sliding_window": 4096}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
# transformers' defaults for the values that a saved config may leave out.
_DEFAULTS: dict[str, Config] = {
    "llama": _LLAMA | {"vocab_size": 32000, "intermediate_size": 11008},
    "mistral": _LLAMA | {"num_key_value_heads": 8, "sliding_window": 4096},
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA
    | {"sliding_window_pattern": 6, "vocab_size": 262208, "max_position_embeddings": 131072},
    "gpt_oss": {"sliding_window_pattern": 2},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},  # this default is vLLM's
    "cohere2": {"sliding_window_pattern": 4},
    "llama4_text": {"sliding_window_pattern": 4},
    **{name: {"use_sliding_window": False} for name in ("qwen2", "qwen3", "qwen3_moe")},
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _LATENT),
    **{name: {"full_attention_interval": 4} for name in ("qwen3_next", "qwen3_5_text")},
}


def with_defaults(text: Config) -> Config:
    return {**_DEFAULTS.get(str(text.get("model_type")), {}), **text}


def layer_kinds(text: Config) -> tuple[list[str], str | None]:
    """Returns the kind of each layer, and a reason if that may be wrong.

    A layer of an unknown kind counts as full attention, which needs the most memory.
    """
    named = text.get("layer_types") or text.get("layers_block_type")
    named = named or text.get("hybrid_override_pattern")
    doubt = None
    if isinstance(named, list | str):
        kinds = [_KINDS.get(str(name), FULL) for name in named[:_MOST_LAYERS]]
        unknown = {str(name) for name in named} - _KINDS.keys()
        if unknown:
            doubt = f"it has layers of the kind {min(unknown)}"
    else:
        depth = count(
            text, "num_hidden_layers", "n_layer", "num_layers", "n_layers", "decoder_layers"
        )
        kinds = [_kind_by_rule(text, index) for index in range(min(depth, _MOST_LAYERS))]
        # Each layer has both attention and a recurrent state.
        if count(text, "mamba_d_state") and STATE not in kinds:
            kinds += [STATE] * len(kinds)
    # The last layers of some models read the cache of earlier ones.
    return kinds[: len(kinds) - count(text, "num_kv_shared_layers")], doubt


def layer_config(text: Config, index: int, kind: str) -> Config:
    """Returns the config with the values that one layer has of its own."""
    if kind == FULL:
        own = {
            "head_dim": count(text, "global_head_dim"),
            "num_key_value_heads": count(text, "num_global_key_value_heads"),
        }
    else:
        own = {key: count(text, f"swa_{key}") for key in _SIZES_OF_ATTENTION}
    layer = {**text, **{key: size for key, size in own.items() if size}}
    indexers = text.get("indexer_types")
    if isinstance(indexers, list) and indexers[index : index + 1] == ["shared"]:
        layer["index_head_dim"] = 0
    keys = (f"{index:0{digits}}" for digits in (1, 2, 3))  # transformers pads them with zeros
    return layer | dict(section(section(text, "per_layer_config"), *keys))


def _kind_by_rule(text: Config, index: int) -> str:
    every = count(text, "full_attention_interval")
    if every:
        return FULL if (index + 1) % every == 0 else STATE
    period = count(text, "attn_layer_period")
    if period:
        return FULL if index % period == count(text, "attn_layer_offset") else STATE
    listed = text.get("attn_layer_indices") or text.get("full_attn_idxs")
    if isinstance(listed, list):
        return FULL if index in listed else STATE
    listed = section(text, "linear_attn_config").get("full_attn_layers")
    if isinstance(listed, list):
        return FULL if index + 1 in listed else STATE
    pattern = text.get("hybrid_layer_pattern")
    if isinstance(pattern, list):
        return SLIDING if pattern[index : index + 1] == [1] else FULL
    if "mamba" in str(text.get("model_type")):
        return STATE
    has_window = count(text, "sliding_window", "attention_chunk_size") > 0
    if not has_window or text.get("use_sliding_window") is False:
        return FULL
    every = count(text, "sliding_window_pattern")
    return FULL if every and (index + 1) % every == 0 else SLIDING
