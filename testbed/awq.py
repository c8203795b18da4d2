"""Round a model's linear layers to four bits, in AWQ's format.

python -m testbed.awq FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

GROUP = 32
NIBBLE_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def pack(values: torch.Tensor) -> torch.Tensor:
    columns = values.int().reshape(values.shape[0], -1, 8)
    packed = torch.zeros(columns.shape[:2], dtype=torch.int32)
    for place, column in enumerate(NIBBLE_ORDER):
        packed |= columns[:, :, column] << (4 * place)
    return packed


def quantise(folder: Path) -> None:
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name).float().T
        groups = weight.reshape(-1, GROUP, weight.shape[1])
        low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
        scales = (high - low).clamp(min=1e-4) / 15
        zeros = (-low / scales).round().clamp(0, 15)
        levels = ((groups / scales).round() + zeros).clamp(0, 15)
        stem = name.removesuffix("weight")
        tensors[f"{stem}qweight"] = pack(levels.reshape(weight.shape))
        tensors[f"{stem}qzeros"] = pack(zeros.squeeze(1))
        tensors[f"{stem}scales"] = scales.squeeze(1).half().contiguous()
    save_file(tensors, folder / "quantised")
    (folder / "quantised").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": GROUP,
        "zero_point": True,
        "version": "gemm",
    }
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    quantise(Path(sys.argv[1]))
