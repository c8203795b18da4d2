"""One layer's experts, and the layouts in which adapters for them are saved.

PEFT saves either a pair of tensors for each expert's projection, or, since transformers fused the
experts, one pair for all gate and up projections and one for all down projections. vLLM takes one
layout for each model, and only with every projection present.
"""

import torch
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.peft_helper import PEFTHelper

from vllm_worker.engine.adapter_fit.refusal import MERGE, OWN_BASE, Refusal
from vllm_worker.engine.protocols import ModelAdapters

Pairs = dict[str, LoRALayerWeights]  # the tensors A and B, by the name of their module


class Experts:
    def __init__(self, name: str, module: FusedMoEWithLoRA, parts: list[str]) -> None:
        self.name, self._module, config = name, module, module.moe_config
        self._count = module.global_num_experts
        hidden, inner = config.hidden_dim_unpadded, config.intermediate_size
        # In vLLM's order: gate, down and up, or up and down where there is no gate.
        sizes = [(hidden, inner), (inner, hidden), (hidden, inner)][: 2 + config.is_act_and_mul]
        self.part_sizes = {part: sizes[place % len(sizes)] for place, part in enumerate(parts)}
        self._projections = [parts[place :: len(sizes)] for place in range(len(sizes))]
        # PEFT wraps the module once for each parameter, so the first lies under `base_layer`.
        self._up, self._down = f"{name}.base_layer", name
        self._fused_sizes = {
            self._up: (hidden, inner * (len(sizes) - 1)),
            self._down: (inner, hidden),
        }
        self.fused_names = [] if module.enable_moe_shared_loras else list(self._fused_sizes)

    def lay_out(self, lora: LoRAModel, manager: ModelAdapters, options: PEFTHelper) -> None:
        """Brings what `lora` has for these experts into the layout that vLLM takes."""
        fused = {name: lora.loras.pop(name) for name in self.fused_names if name in lora.loras}
        has_parts = any(part in lora.loras for part in self.part_sizes)
        if fused and has_parts:
            raise Refusal(f"it has both fused and separate tensors for {self.name}.", MERGE)
        if has_parts and not self._module.enable_moe_shared_loras:
            self._fill_in_parts(lora.loras)
        if not fused:
            return
        fused = self._as_read_by_vllm(fused, options)
        like = next(iter(fused.values()))
        for name, size in self._fused_sizes.items():
            lora.loras[name] = fused.get(name) or _zeros(name, size, self._count, like)
        if not isinstance(self._module, FusedMoE3DWithLoRA):
            # vLLM would need a flag at its start for this, and another on the request.
            for name in self._fused_sizes:
                lora.loras[name].optimize()
            manager._convert_3d_to_2d_moe_lora(lora, self._module, self.name)

    def _fill_in_parts(self, loras: Pairs) -> None:
        anyone = next(loras[part] for part in self.part_sizes if part in loras)
        for parts in self._projections:
            like = next((loras[part] for part in parts if part in loras), anyone)
            for part in parts:
                if part not in loras:
                    loras[part] = _zeros(part, self.part_sizes[part], like.rank, like)

    def _as_read_by_vllm(self, fused: Pairs, options: PEFTHelper) -> Pairs:
        readings = [fused]
        if set(fused) == {self._down}:  # either parameter has this name when it is alone
            saved = fused[self._down]
            rank, scaling = options.get_rank_and_scaling(f"{saved.module_name}.base_layer")
            up = LoRALayerWeights(self._up, rank, 1, saved.lora_a, saved.lora_b, scaling)
            readings.append({self._up: up})
        for reading in readings:
            if self._fits(reading, transposed=False):
                return reading
            # Older releases of PEFT took the inputs for the outputs in most families.
            if self._fits(reading, transposed=True):
                return {name: self._transposed(pair) for name, pair in reading.items()}
        found = " and ".join(
            f"{list(pair.lora_a.shape)} by {list(pair.lora_b.shape)}" for pair in fused.values()
        )
        hidden, inner = reversed(self._fused_sizes[self._down])
        raise Refusal(
            f"its tensors for {self.name} are {found}, which at the rank in adapter_config.json "
            f"does not fit this model's {self._count} experts of {hidden} by {inner}.",
            OWN_BASE,
        )

    def _fits(self, reading: Pairs, *, transposed: bool) -> bool:
        for name, pair in reading.items():
            inputs, outputs = self._fused_sizes[name][:: -1 if transposed else 1]
            rows = pair.rank * self._count
            if (pair.lora_a.shape, pair.lora_b.shape) != ((rows, inputs), (outputs, rows)):
                return False
        return True

    def _transposed(self, pair: LoRALayerWeights) -> LoRALayerWeights:
        """A's rows go by expert and then by rank, and B's columns by rank and then by expert."""
        a = pair.lora_a.unflatten(0, (self._count, -1))
        b = pair.lora_b.unflatten(1, (-1, self._count))
        pair.lora_a = b.permute(2, 1, 0).flatten(0, 1).contiguous()
        pair.lora_b = a.permute(2, 1, 0).flatten(1, 2).contiguous()
        return pair


def _zeros(name: str, size: tuple[int, int], rows: int, like: LoRALayerWeights) -> LoRALayerWeights:
    inputs, outputs = size
    a = torch.zeros(rows, inputs, dtype=like.lora_a.dtype)
    b = torch.zeros(outputs, rows, dtype=like.lora_a.dtype)
    return LoRALayerWeights(name, like.rank, 1, a, b, like.scaling)
