"""Computes the size of a model's KV cache and recurrent state, as vLLM lays them out."""

from collections import Counter
from dataclasses import dataclass

from vllm_worker.sizing.config import Config, Flags, count, quantization, section, text_model
from vllm_worker.sizing.layer_kinds import (
    FULL,
    NONE,
    SLIDING,
    STATE,
    layer_config,
    layer_kinds,
    with_defaults,
)
from vllm_worker.sizing.weights import bytes_a_number
from vllm_worker.vllm_facts.flag_names import FlagName

_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_ENCODERS = ("bert", "roberta", "mpnet", "electra", "clip", "siglip")
# Models with these keys compress or share their caches in ways that this module does not cover.
_UNUSUAL_KEYS = (
    *("compress_ratios", "index_topk", "sparse_attention_config", "cross_attention_layers"),
    *("block_configs", "is_encoder_decoder", "attn_type_list"),
)


@dataclass(frozen=True)
class KvCache:
    """The cache's sizes on one GPU."""

    bytes_a_token: int = 0  # of the layers that see the whole context
    windowed_bytes_a_token: int = 0
    window: int = 0
    state_bytes: int = 0  # of recurrent layers, for each sequence
    doubt: str | None = None  # why these sizes may be wrong

    @property
    def all_bytes_a_token(self) -> int:
        return self.bytes_a_token + self.windowed_bytes_a_token

    def bytes_for(self, tokens: int, in_flight: int = 0) -> int:
        """Returns the cache needed by one sequence of this length.

        A sliding window must also hold the `in_flight` tokens of a prompt that are being computed.
        """
        windowed = self.windowed_bytes_a_token * min(tokens, self.window + in_flight)
        return self.bytes_a_token * tokens + windowed + 2 * self.state_bytes  # one is a checkpoint


def kv_cache(config: Config, flags: Flags, tensor_parallel: int = 1) -> KvCache:
    text = with_defaults(text_model(config))
    if any(word in str(text.get("model_type")) for word in _ENCODERS):
        return KvCache()
    kinds, doubt = layer_kinds(text)
    sizes: Counter[str] = Counter()
    for index, kind in enumerate(kinds):
        if kind in (FULL, SLIDING):
            layer = layer_config(text, index, kind)
            sizes[kind] += _bytes_a_layer(layer, config, flags, tensor_parallel)
    state = _state_bytes(text, flags) // tensor_parallel if STATE in kinds else 0
    unusual = [key for key in _UNUSUAL_KEYS if text.get(key)]
    if not kinds or (not sizes.total() and set(kinds) - {STATE, NONE}):
        doubt = "its config does not give the sizes of its attention"
    elif STATE in kinds and not state:
        doubt = "its recurrent layers are of an unknown kind"
    elif unusual:
        doubt = f"its config has {unusual[0]}"
    elif "auto_map" in config and "kv_lora_rank" not in text:
        doubt = doubt or "it brings its own code"
    window = count(text, "sliding_window", "attention_chunk_size")
    return KvCache(sizes[FULL], sizes[SLIDING], window, kinds.count(STATE) * state, doubt)


def _bytes_a_layer(text: Config, config: Config, flags: Flags, gpus: int) -> int:
    number = bytes_a_value(config, flags)
    rank = count(text, "kv_lora_rank")
    if rank:  # latent attention, which every GPU keeps whole
        index = count(text, "index_head_dim")
        return int((rank + count(text, "qk_rope_head_dim")) * number) + index + 4 * bool(index)
    heads = count(text, *_HEADS)
    kv_heads = count(text, "num_key_value_heads", "num_kv_heads", "multi_query_group_num") or heads
    if text.get("multi_query") and not text.get("new_decoder_architecture"):
        kv_heads = 1
    size = count(text, "head_dim", "kv_channels", "attention_head_dim")
    size = size or count(text, *_WIDTH) // max(heads, 1)
    # With more GPUs than heads, each has a copy of one.
    return int(max(1, kv_heads // gpus) * (size + (count(text, "v_head_dim") or size)) * number)


def bytes_a_value(config: Config, flags: Flags) -> float:
    chosen, stored = flags.get(FlagName.KV_CACHE_DTYPE, "auto"), quantization(config)
    if chosen == "auto":
        scheme = section(stored, "kv_cache_scheme").get("num_bits") == 8
        asks_fp8 = str(stored.get("kv_cache_quant_algo")).upper() == "FP8"
        return 1 if scheme or asks_fp8 else bytes_a_number(flags)
    return 1 if "8" in chosen else 0.5625 if "4" in chosen else 2  # four bits come with scales


def _state_bytes(text: Config, flags: Flags) -> int:
    def size(*keys: str) -> int:
        return count(text, *keys)

    number = bytes_a_number(flags)
    kept = flags.get(FlagName.MAMBA_SSM_CACHE_DTYPE) or text.get("mamba_ssm_dtype")
    kept = kept or text.get("mamba_ssm_cache_dtype")
    state_number = 4 if kept == "float32" else number
    values = size("linear_num_value_heads") * size("linear_value_head_dim")
    if values:  # gated delta
        keys = size("linear_num_key_heads") * size("linear_key_head_dim")
        convolution = (2 * keys + values) * (size("linear_conv_kernel_dim") - 1)
        return convolution * number + values * size("linear_key_head_dim") * state_number
    kimi = section(text, "linear_attn_config")
    if kimi:
        values = count(kimi, "num_heads") * count(kimi, "head_dim")
        convolution = 3 * values * (count(kimi, "short_conv_kernel_size") - 1)
        return convolution * number + values * count(kimi, "head_dim") * 4
    depth = size("mamba_d_state", "ssm_state_size", "state_size")
    if depth:
        inner = size("mamba_num_heads") * size("mamba_head_dim")
        inner = inner or size("mamba_expand", "expand") * size("hidden_size")
        groups = 2 * size("mamba_n_groups", "n_groups") * depth
        convolution = (inner + groups) * (size("mamba_d_conv", "conv_kernel") - 1)
        return convolution * number + inner * depth * state_number
    return size("hidden_size") * max(0, size("conv_L_cache") - 1) * number
