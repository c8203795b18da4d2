"""The models that the worker is compared with transformers and PEFT on."""

import json
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    config: dict
    sharded: bool = False
    variables: dict = field(default_factory=dict)  # the worker's
    meant: dict = field(default_factory=dict)  # what those variables mean, as changes to the config
    adapters: dict = field(default_factory=dict)  # each one's options for PEFT


def _rope(theta, kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


_GROUPED = {"num_key_value_heads": 2, "head_dim": 64}
_TIED, _UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
_EVERY_LAYER = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
_ATTENTION = {"r": 16, "lora_alpha": 8, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]}

FAMILIES = {
    "llama": Family(
        _GROUPED | _UNTIED | _rope(5e5, "llama3", **_LLAMA3),
        sharded=True,
        adapters={"every-layer": _EVERY_LAYER, "attention": _ATTENTION},
    ),
    "qwen2": Family(
        _GROUPED | _TIED | _rope(1e6),
        variables={"HF_OVERRIDES": json.dumps({"rope_scaling": {"rope_type": "yarn", **_YARN}})},
        meant=_rope(1e6, "yarn", **_YARN),
    ),
    "qwen3": Family(
        _GROUPED | _UNTIED | _rope(1e6),
        sharded=True,
        variables={"ROPE_SCALING": '{"type": "linear", "factor": 2.0}', "ROPE_THETA": "5000"},
        meant=_rope(5000.0, "linear", factor=2.0),
    ),
    "mistral": Family(_GROUPED | _UNTIED | {"sliding_window": 48}),
    "gemma3_text": Family(
        _GROUPED
        | _TIED
        | {
            "query_pre_attn_scalar": 64,
            "sliding_window": 48,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            },
        }
    ),
    "phi3": Family(
        _UNTIED | _rope(1e4, partial_rotary_factor=0.75),
        adapters={"first": _EVERY_LAYER, "second": _EVERY_LAYER},
    ),
    "gpt_neox": Family(_UNTIED),
    "qwen3_moe": Family(
        # Every expert is used, since a rounding error could otherwise pick another one.
        _GROUPED
        | _UNTIED
        | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128},
        sharded=True,
    ),
}
