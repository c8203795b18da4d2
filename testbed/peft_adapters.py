"""Adapters as PEFT itself saves them, and the logprobs that it gives with them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def peft_adapter(model: Any, folder: Path, **options: Any) -> Any:
    """Saves a random adapter of a transformers model, and returns that model with it applied."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 8} | options))
    for name, parameter in adapted.named_parameters():
        if ".lora_" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(folder)
    return adapted.eval()


def edit_tensors(folder: Path, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> Path:
    from safetensors.torch import load, save_file

    path = folder / "adapter_model.safetensors"
    tensors = edit(load(path.read_bytes()))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return folder


def prompt_logprobs(model: Any, tokens: list[int]) -> list[float]:
    """Of each token but the first."""
    import torch

    with torch.no_grad():
        scores = model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
    return [float(scores[place, token]) for place, token in enumerate(tokens[1:])]
