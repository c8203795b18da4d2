"""Against measurements on an H100, published by the llm-d project (Apache-2.0).

They are from accuracy/accuracy_report.md in llm-d-incubation/llm-d-planner, on vLLM 0.18 and 0.19.
Those releases left no room for CUDA graphs, so the plan here is for an eager engine.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sizing.models import LLAMA_8B, QWEN_7B, QWEN_14B, header_of
from vllm_worker.sizing import Weights
from vllm_worker.sizing.capacity import GIB, activation_bytes, capacity
from vllm_worker.sizing.config import with_quant_file
from vllm_worker.sizing.kv_cache import kv_cache
from vllm_worker.sizing.weights import expert_padding_bytes, loaded_bytes

AS_MEASURED = {"gpu_memory_utilization": 0.95, "max_num_seqs": 1024, "enforce_eager": True}


def weights_of(config, flags, dtype="BF16", stored=None):
    header = header_of(stored or config, dtype)
    size = max(tensor["data_offsets"][1] for tensor in header.values())
    return loaded_bytes(Weights({"file": size}, lambda: {"file": header}), config, flags)


@pytest.mark.parametrize(
    ("config", "flags", "gpus", "weights_gib", "cache_gib", "tokens"),
    [
        (LLAMA_8B, {}, 1, 14.99, 58.11, 476_016),
        (LLAMA_8B, {}, 2, 7.51, 63.76, None),
        (LLAMA_8B, {}, 4, 3.77, 67.44, None),
        (LLAMA_8B, {"kv_cache_dtype": "fp8"}, 1, 14.99, 58.11, 952_032),
        (LLAMA_8B, {"dtype": "float32"}, 1, 29.98, 42.80, 175_296),
        (LLAMA_8B, {"quantization": "fp8"}, 1, 8.49, 64.61, None),
        (QWEN_7B, {}, 1, 14.25, 58.53, 1_096_000),
        (QWEN_7B, {}, 2, 7.12, 63.84, None),
        (QWEN_7B, {}, 4, 3.55, 67.34, None),
        (QWEN_14B, {}, 1, 27.52, 45.23, None),
    ],
)
def test_weights_and_cache_are_within_one_percent(
    config, flags, gpus, weights_gib, cache_gib, tokens
):
    weights = weights_of(config, flags)
    room = capacity(weights, config, AS_MEASURED | flags, 79.19 * GIB, gpus)
    assert weights / gpus / GIB == pytest.approx(weights_gib, rel=0.01)
    assert room.cache_bytes / GIB == pytest.approx(cache_gib, rel=0.01)
    assert tokens is None or room.jobs_of(1) == pytest.approx(tokens, rel=0.01)


@pytest.mark.parametrize(
    ("vocabulary", "width", "inner", "experts", "gib"),
    [
        pytest.param(32016, 4096, 11008, 0, 0.77, id="CodeLlama 7B"),
        pytest.param(100352, 5120, 17920, 0, 1.52, id="Phi-4"),
        pytest.param(256000, 3072, 24576, 0, 3.63, id="Gemma 7B"),
        pytest.param(151936, 2048, 6144, 8, 2.68, id="Qwen3 30B-A3B"),
        pytest.param(102400, 2048, 10944, 6, 1.93, id="DeepSeek-V2-Lite"),
        pytest.param(32000, 4096, 14336, 2, 1.21, id="Mixtral"),
        pytest.param(201088, 2880, 2880, 4, 2.87, id="gpt-oss-20b"),
    ],
)
def test_activations_are_within_two_fifths_of_a_gib(vocabulary, width, inner, experts, gib):
    config = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner}
    planned = activation_bytes(config | {"num_experts_per_tok": experts}, AS_MEASURED, 8192)
    assert planned / GIB == pytest.approx(gib, abs=0.4)


def test_what_vllm_halves_or_skips_is_not_counted():
    plain = weights_of(LLAMA_8B, {})
    assert weights_of(LLAMA_8B, {}, "F32") == plain
    assert weights_of(LLAMA_8B, {}, stored=LLAMA_8B | {"num_hidden_layers": 33}) == plain
    assert weights_of(LLAMA_8B | {"tie_word_embeddings": True}, {}) == plain - 2 * 128256 * 4096


def test_the_padding_of_gpt_oss_120b_is_counted():
    config = {"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36}
    config |= {"num_local_experts": 128, "quantization_config": {"quant_method": "mxfp4"}}
    assert 64 < 60.8 + expert_padding_bytes(config) / GIB < 66
    assert expert_padding_bytes(config | {"quantization_config": {"quant_method": "fp8"}}) == 0


@pytest.mark.parametrize(("producer", "share"), [({"name": "modelopt"}, 0.5), ({}, 1)])
def test_an_fp8_cache_in_the_quant_file_counts_where_vllm_obeys_it(producer, share):
    file = {"producer": producer, "quantization": {"kv_cache_quant_algo": "FP8"}}
    planned = kv_cache(with_quant_file(LLAMA_8B, file), {})
    assert planned.bytes_a_token == share * kv_cache(LLAMA_8B, {}).bytes_a_token


_GEMMA_4 = {"head_dim": 256, "num_attention_heads": 16, "num_key_value_heads": 8}
_GEMMA_4 |= {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5}
_OWN_SIZES = {f"{i:02}": {"head_dim": 512, "num_key_value_heads": 2} for i in range(5, 30, 6)}
_MIMO = {"num_hidden_layers": 48, "hybrid_layer_pattern": [0] * 9 + [1] * 39, "head_dim": 192}
_MIMO |= {"v_head_dim": 128, "num_key_value_heads": 4, "swa_num_key_value_heads": 8}
_LINEAR = {"full_attn_layers": [*range(4, 93, 4), 93], "short_conv_kernel_size": 4}
_KIMI = {"num_hidden_layers": 93, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
_KIMI |= {"linear_attn_config": _LINEAR | {"num_heads": 96, "head_dim": 128}}
_NEMOTRON = {"model_type": "nemotron_h", "hybrid_override_pattern": "M" * 54 + "*" * 10}
_NEMOTRON |= {"mamba_num_heads": 256, "mamba_head_dim": 64, "ssm_state_size": 256, "n_groups": 8}
_NEMOTRON |= {"conv_kernel": 4, "attention_head_dim": 128, "num_key_value_heads": 8}


@pytest.mark.parametrize(
    ("config", "token", "state"),
    [
        (_GEMMA_4 | {"global_head_dim": 512, "num_global_key_value_heads": 2}, 225_280, 0),
        (_GEMMA_4 | {"per_layer_config": _OWN_SIZES}, 225_280, 0),
        (_MIMO, 222_720, 0),
        (_KIMI, 27_648, 449_372_160),
        (_NEMOTRON, 40_960, 912_605_184),
    ],
)
def test_layers_that_differ_take_what_vllm_gave_them_on_the_null_gpu(config, token, state):
    cache = kv_cache(config, {})
    assert (cache.all_bytes_a_token, cache.state_bytes, cache.doubt) == (token, state, None)


def test_a_layout_that_is_not_known_says_so():
    assert kv_cache(LLAMA_8B, {}).doubt is None
    assert "folded" in kv_cache(LLAMA_8B | {"layer_types": ["folded"] * 32}, {}).doubt
    assert kv_cache({"model_type": "new"}, {}).doubt


_KEYS = st.sampled_from([*LLAMA_8B, "layer_types", "sliding_window", "text_config", "kv_lora_rank"])
_VALUES = st.none() | st.integers(0, 10**6) | st.text(max_size=3) | st.lists(st.text(max_size=3))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.dictionaries(_KEYS, _VALUES))
def test_any_config_gives_a_context_within_the_one_asked_for(config):
    assert 0 <= capacity(10**9, config, AS_MEASURED, 24 * GIB, 1).longest_context(4096) <= 4096
