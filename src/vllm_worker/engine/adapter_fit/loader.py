"""vLLM's reader of adapters, made to check that each tensor has a place of its own shape.

vLLM drops a tensor whose name it does not know, and copies one that is too small into a corner.
"""

from collections.abc import Mapping

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.utils import is_base_embedding_weights
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_worker.engine.adapter_fit.refusal import MERGE, OWN_BASE, SAVE_AGAIN, Refusal
from vllm_worker.engine.adapter_fit.slots import Slot, Slots
from vllm_worker.engine.protocols import ModelAdapters

_PLAIN_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_ROWS_AT_ONCE = 1024


class _AnyName(set[str]):
    """Turns off vLLM's check of module names, which sees only the last part of each name."""

    def __contains__(self, name: object) -> bool:
        return True


def checking_loader(manager: ModelAdapters) -> type:
    """A class in the place of vLLM's LoRAModel, for the model that `manager` adapts."""
    slots = Slots(manager)

    class CheckedLoRAModel(LoRAModel):  # type: ignore[misc]
        placed: set[str]
        strays: dict[str, Refusal]  # another stage of a pipeline may have a place for these

        @classmethod
        def from_local_checkpoint(
            cls, path: str, names: set[str], *args: object, **kw: object
        ) -> LoRAModel:
            return super().from_local_checkpoint(path, _AnyName(names), *args, **kw)

        @classmethod
        def from_lora_tensors(
            cls,
            lora_model_id: int,
            tensors: Mapping[str, torch.Tensor],
            peft_helper: PEFTHelper,
            **kw: object,
        ) -> LoRAModel:
            for name in filter(is_base_embedding_weights, tensors):
                _check_saved_embedding(name, tensors[name], manager.model)
            lora = super().from_lora_tensors(lora_model_id, tensors, peft_helper, **kw)
            _place(lora, slots, manager)
            for experts in slots.experts:
                experts.lay_out(lora, manager, peft_helper)
            return lora

    return CheckedLoRAModel


def _place(lora: LoRAModel, slots: Slots, manager: ModelAdapters) -> None:
    if not lora.loras:
        raise Refusal("it holds no LoRA tensors for this model.", SAVE_AGAIN)
    for name, whole in lora.modules_to_save.items():
        for tensor in (whole.weight, whole.bias):
            if tensor is not None:
                _check_finite(name, _peak(tensor), manager.lora_config.lora_dtype)
    saved, lora.loras = lora.loras, {}
    lora.placed, lora.strays = set(), {}
    for name, pair in saved.items():
        if pair.lora_a is None or pair.lora_b is None:
            raise Refusal(f"it has only one of lora_A and lora_B for {name}.", SAVE_AGAIN)
        peaks = _peak(pair.lora_a), _peak(pair.lora_b) * abs(pair.scaling)
        for peak in peaks:
            _check_finite(name, peak, manager.lora_config.lora_dtype)
        home = slots.home_of(name)
        if home in lora.loras:
            raise Refusal(f"it has two pairs of tensors for {home}.", SAVE_AGAIN)
        if home in slots.sizes:
            _check_shape(name, pair, slots.sizes[home])
        if home:
            lora.placed.add(name)
        # Training on text alone leaves a tower's lora_B at zero, and that changes nothing.
        elif all(peaks) and not slots.never_runs(name):
            lora.strays[name] = _why_no_place(name, slots, manager)
        lora.loras[home or name] = pair


def _peak(tensor: torch.Tensor) -> float:
    """The largest absolute value, or NaN if the tensor holds one."""
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _check_finite(name: str, peak: float, dtype: torch.dtype) -> None:
    if peak <= torch.finfo(dtype).max:
        return
    fix = "Use a checkpoint from before the training diverged."
    if dtype is torch.float16:
        fix += " If it was trained in bfloat16, set DTYPE=bfloat16."
    kind = str(dtype).removeprefix("torch.")
    raise Refusal(f"its tensors for {name} hold NaN, or numbers too large for {kind}.", fix)


def _check_shape(name: str, pair: LoRALayerWeights, slot: Slot) -> None:
    a, b = list(pair.lora_a.shape), list(pair.lora_b.shape)
    # Factors that the experts share come stacked, with one more dimension in front.
    if len(a) < 2 or len(b) < 2 or a[-2] != pair.rank or b[-1] != pair.rank:
        problem = f"its tensors for {name} are {a} and {b}, and its config has rank {pair.rank}."
        raise Refusal(problem, "Use the adapter_config.json that was saved with these tensors.")
    outputs = slot.outputs or b[-2]
    if (a[-1], b[-2]) != (slot.inputs, outputs):
        raise Refusal(
            f"it is for another model: its {name} has {a[-1]} inputs and {b[-2]} outputs, "
            f"and this model's has {slot.inputs} and {outputs}.",
            OWN_BASE,
        )


def _why_no_place(name: str, slots: Slots, manager: ModelAdapters) -> Refusal:
    problem = f"it changes {name}, which this engine does not adapt."
    parts = manager.mm_mapping if manager.supports_mm else None
    if parts and name.startswith((*parts.tower_model, *parts.connector)):
        is_off = not manager.lora_config.enable_tower_connector_lora
        if is_off and manager.model.supports_tower_connector_lora:
            return Refusal(problem, "Set ENABLE_TOWER_CONNECTOR_LORA=true on the endpoint.")
        return Refusal(problem, MERGE)
    if name.rpartition(".")[2] in getattr(manager, "disabled_embedding_modules", ()):  # after 0.32
        return Refusal(problem, "Set ENABLE_LORA_EMBEDDING_MODULES=true on the endpoint.")
    if not manager._match_target_modules(name):
        return Refusal(problem, "Add that module to LORA_TARGET_MODULES, or unset the variable.")
    if ".experts." in name and slots.experts and not slots.experts[0].part_sizes:
        return Refusal(problem, "Set ENABLE_MIXED_MOE_LORA_FORMAT=true on the endpoint.")
    problem = f"it changes {name}, and this model has no such module that vLLM can adapt."
    return Refusal(problem, f"{OWN_BASE} If this is that model, merge the adapter into it.")


def _check_saved_embedding(name: str, saved: torch.Tensor, model: torch.nn.Module) -> None:
    """PEFT saves the whole embedding or head beside its LoRA, and loads it. vLLM drops it."""
    kind = name.split(".")[-3]
    layers = [
        layer
        for place, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, VocabParallelEmbedding)
        and place.removesuffix(".base_layer").rpartition(".")[2] == kind
    ]
    if layers and not any(_holds(layer, saved) for layer in layers):
        problem = f"it brings its own {kind}, which is not this model's, and vLLM cannot swap that."
        raise Refusal(problem, MERGE)


def _holds(layer: VocabParallelEmbedding, saved: torch.Tensor) -> bool:
    if saved.shape != (layer.org_vocab_size, layer.embedding_dim):
        return False
    weight = getattr(layer, "weight", None)
    if weight is None or weight.dtype not in _PLAIN_TYPES:
        return True  # a quantised layer has only its shape to compare
    shard = layer.shard_indices
    theirs = saved[shard.org_vocab_start_index : shard.org_vocab_end_index]
    chunks = zip(
        weight[: len(theirs)].split(_ROWS_AT_ONCE), theirs.split(_ROWS_AT_ONCE), strict=True
    )
    # Either may have been rounded to 16 bits.
    rounding = torch.finfo(torch.bfloat16).eps
    return all(
        torch.allclose(ours.float(), other.to(ours.device).float(), rtol=rounding, atol=1e-6)
        for ours, other in chunks
    )
