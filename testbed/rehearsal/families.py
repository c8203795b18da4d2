"""Small configs of the model families that users bring, to be run with LOAD_FORMAT=dummy."""

import json
import shutil
from pathlib import Path

from testbed.real_models import model_files
from testbed.rehearsal.bitsandbytes_weights import write_weights

_VOCABULARY = 49152  # that of the test model, whose tokenizer they borrow
_DENSE = {
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 2,
    "vocab_size": _VOCABULARY,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
_HYBRID = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_hidden_layers": 4,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [128, 128],
}
# Published FP8 models leave these whole, and Hopper's block kernel cannot take so narrow a layer.
_ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(_DENSE["num_hidden_layers"])]
_VISION_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


def _text(architecture, model_type, **fields):
    return {**_DENSE, "architectures": [architecture], "model_type": model_type, **fields}


def _four_bit(method, **fields):
    quantization = {"quant_method": method, "bits": 4, "group_size": 128, **fields}
    return {**_QWEN3, "torch_dtype": "float16", "quantization_config": quantization}


def _vision(architecture, model_type, *, text, rope, deepstack):
    rope = {"rope_type": "default", "mrope_interleaved": True, "rope_theta": 1e6, **rope}
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "torch_dtype": "bfloat16",
        **{field: _VOCABULARY + offset for offset, field in enumerate(_VISION_TOKENS)},
        "text_config": {**_DENSE, **text, "vocab_size": _VOCABULARY + 128, "rope_parameters": rope},
        "vision_config": {
            "depth": 2,
            "hidden_size": 256,
            "intermediate_size": 512,
            "num_heads": 4,
            "out_hidden_size": _DENSE["hidden_size"],
            "deepstack_visual_indexes": deepstack,
        },
    }


_LLAMA = _text("LlamaForCausalLM", "llama")
_QWEN3 = _text("Qwen3ForCausalLM", "qwen3")
_QWEN3_MOE = _text("Qwen3MoeForCausalLM", "qwen3_moe", **_EXPERTS)

FAMILIES = {
    "llama": _LLAMA,
    "qwen3": _QWEN3,
    "qwen3moe": _QWEN3_MOE,
    "mistral": _text("MistralForCausalLM", "mistral"),
    "gemma3": _text("Gemma3ForCausalLM", "gemma3_text", sliding_window=512),
    "awq": _four_bit("awq", zero_point=True, version="gemm"),
    "gptq": _four_bit("gptq", desc_act=False, sym=True),
    "fp8": {**_QWEN3, "quantization_config": _FP8},
    "fp8moe": {
        **_QWEN3_MOE,
        "quantization_config": {**_FP8, "modules_to_not_convert": _ROUTERS},
    },
    "bnb": {
        **_LLAMA,
        "tie_word_embeddings": True,
        "quantization_config": {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_compute_dtype": "bfloat16",
        },
    },
    "gptoss": _text(
        "GptOssForCausalLM",
        "gpt_oss",
        head_dim=64,
        num_local_experts=8,
        num_experts_per_tok=2,
        sliding_window=128,
        quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    ),
    "deepseek": _text(
        "DeepseekV3ForCausalLM",
        "deepseek_v3",
        n_routed_experts=16,
        moe_intermediate_size=512,
        first_k_dense_replace=1,
        quantization_config=_FP8,
    ),
    "qwen3next": _text("Qwen3NextForCausalLM", "qwen3_next", **_EXPERTS, **_HYBRID),
    "qwen3vl": _vision(
        "Qwen3VLForConditionalGeneration",
        "qwen3_vl",
        text={},
        rope={"mrope_section": [24, 20, 20]},
        deepstack=[0],
    ),
    "qwen35": _vision(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        text=_HYBRID,
        rope={"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25},
        deepstack=[],
    ),
}


def write_family(name: str, folder: Path, **changes: object) -> Path:
    config = FAMILIES[name] | changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model_files()[file], folder / file)
    if "vision_config" in config:
        _add_vision_tokens(folder)
        _add_processors(folder)
    if name == "bnb":
        write_weights(folder, config)
    return folder


def _add_vision_tokens(folder: Path) -> None:
    vocabulary, settings = folder / "tokenizer.json", folder / "tokenizer_config.json"
    tokenizer = json.loads(vocabulary.read_bytes())
    added = tokenizer["added_tokens"]
    for offset, word in enumerate(_VISION_TOKENS.values()):
        added.append({**added[0], "id": _VOCABULARY + offset, "content": word})
    vocabulary.write_text(json.dumps(tokenizer))
    decoder = {token.pop("id"): token for token in added}
    settings.write_text(
        json.dumps(json.loads(settings.read_bytes()) | {"added_tokens_decoder": decoder})
    )


def _add_processors(folder: Path) -> None:
    common = {
        "processor_class": "Qwen3VLProcessor",
        "size": {"longest_edge": 262144, "shortest_edge": 4096},
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
    }
    for file, kind in {
        "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }.items():
        (folder / file).write_text(json.dumps(common | kind))
