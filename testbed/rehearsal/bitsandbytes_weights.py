"""A four-bit checkpoint of zeros: bitsandbytes' loader reads files even with LOAD_FORMAT=dummy."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

_BLOCK = 64


def write_weights(folder: Path, config: dict) -> None:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
    shapes |= {"mlp.down_proj": (hidden, inner)}
    embedding, norm = np.zeros((config["vocab_size"], hidden), "f2"), np.ones(hidden, "f2")
    tensors = {"model.embed_tokens.weight": embedding, "model.norm.weight": norm}
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        tensors[f"{layer}.input_layernorm.weight"] = norm
        tensors[f"{layer}.post_attention_layernorm.weight"] = norm
        for name, shape in shapes.items():
            tensors |= _quantised(f"{layer}.{name}.weight", shape)
    save_file(tensors, folder / "model.safetensors")


def _quantised(name: str, shape: tuple[int, int]) -> dict[str, np.ndarray]:
    count = shape[0] * shape[1]
    state = {"quant_type": "nf4", "blocksize": _BLOCK, "dtype": "bfloat16", "shape": shape}
    return {
        name: np.zeros((count // 2, 1), "u1"),
        f"{name}.absmax": np.ones(count // _BLOCK, "f4"),
        f"{name}.quant_map": np.linspace(-1, 1, 16, dtype="f4"),
        f"{name}.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), "u1"),
    }
