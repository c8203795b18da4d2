"""The places in a built model that take an adapter's tensors, with their unsharded sizes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from vllm.lora.layers import (
    FusedMoEWithLoRA,
    LogitsProcessorWithLoRA,
    VocabParallelEmbeddingWithLoRA,
)
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.models.utils import StageMissingLayer

from vllm_worker.engine.adapter_fit.experts import Experts
from vllm_worker.engine.protocols import ModelAdapters

# Parts of a module's name that differ with the class that was trained and the trainer's wrappers.
_WRAPPERS = {
    "base_model",
    "model",
    "language_model",
    "module",
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
}


@dataclass(frozen=True)
class Slot:
    inputs: int
    outputs: int | None  # None where vLLM itself matches the rows to a run of slices


def _bare(name: str) -> str:
    # Since version 5, transformers calls every block of experts `mlp`.
    parts = name.replace("block_sparse_moe", "mlp").split(".")
    return ".".join(part for part in parts if part not in _WRAPPERS)


class Slots:
    """A model's slots, by the names that adapters use: q_proj, k_proj and v_proj, not qkv_proj."""

    def __init__(self, manager: ModelAdapters) -> None:
        self.sizes: dict[str, Slot] = {}
        self.experts: list[Experts] = []
        for name, module in _adapted_modules(manager):
            parts = manager.packed_modules.get(name, [])
            if isinstance(module, FusedMoEWithLoRA):
                experts = Experts(name, module, parts)
                self.experts.append(experts)
                self.sizes |= {part: Slot(*size) for part, size in experts.part_sizes.items()}
            else:
                self.sizes |= dict(_slots_of(module, parts or [name]))
        self._names = {*self.sizes, *(name for each in self.experts for name in each.fused_names)}
        # An adapter of the text model alone does not know where that is mounted.
        mount = manager.mm_mapping.language_model[0].rstrip(".") if manager.supports_mm else ""
        self._by_bare_name: dict[str, list[str]] = defaultdict(list)
        for name in self._names:
            for reading in {_bare(name), _bare(name.removeprefix(f"{mount}."))}:
                self._by_bare_name[reading].append(name)
        self._left_out = tuple(
            f"{_bare(name)}."
            for name, module in manager.model.named_modules(remove_duplicate=False)
            if isinstance(module, StageMissingLayer)
        )

    def home_of(self, name: str) -> str | None:
        if name in self._names:
            return name
        readings = self._by_bare_name.get(_bare(name), [])
        return readings[0] if len(readings) == 1 else None

    def never_runs(self, name: str) -> bool:
        """True of a vision tower where images are turned off, or an embedding model's head."""
        return f"{_bare(name)}.".startswith(self._left_out)


def _adapted_modules(manager: ModelAdapters) -> Iterator[tuple[str, torch.nn.Module]]:
    """Latent attention decodes with a copy of kv_b_proj, which only newer releases adapt."""
    copied = {each.kv_b_proj for each in manager.model.modules() if isinstance(each, MLAAttention)}
    for name, module in manager.modules.items():
        is_copied = module in copied or getattr(module, "base_layer", None) in copied
        if not is_copied or hasattr(module, "apply_mla_absorbed_kv_b_lora"):
            yield name, module


def _slots_of(module: torch.nn.Module, names: list[str]) -> Iterator[tuple[str, Slot]]:
    layer = module.base_layer
    if isinstance(module, VocabParallelEmbeddingWithLoRA):
        inputs, outputs = layer.org_vocab_size, [layer.embedding_dim]
    elif isinstance(module, LogitsProcessorWithLoRA):
        inputs, outputs = module.hidden_size, [layer.vocab_size]
    elif isinstance(layer, QKVParallelLinear) and len(layer.output_sizes) == 3:
        # Its own `output_sizes` count a key head once for each rank that holds a copy.
        inputs, keys = layer.input_size, layer.total_num_kv_heads
        queries = layer.total_num_heads * layer.head_size
        outputs = [queries, keys * layer.head_size, keys * layer.v_head_size]
    else:
        inputs, outputs = layer.input_size, getattr(layer, "output_sizes", [layer.output_size])
    if len(names) == 1:
        outputs = [sum(outputs)]
    for place, name in enumerate(names):
        yield name, Slot(inputs, outputs[place] if len(outputs) == len(names) else None)
