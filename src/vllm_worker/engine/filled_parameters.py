"""Which of a model's parameters its weights fill, from the writes that are made while it loads.

The names that a model says it loaded are not enough: one name covers the query, key and value of
a layer, or all of its experts, and some models report none.
"""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from vllm_worker.engine.patches.replacing import replace

_NEVER_OPTIONAL = re.compile(r"weight_scale|weight$|weight_packed$|^(w\d+_)?scales$|^bias$")
_NUMBER = re.compile(r"\d+")

Writes = set[tuple[int, int]]  # the offset of each write in its storage, and its number of elements


@dataclass
class _Slot:
    """A parameter as it was built. It keeps no tensor alive, since loading may replace that."""

    name: str
    layer: torch.nn.Module
    shape: torch.Size
    storage: StorageWeakRef
    is_main: bool  # the largest of its layer

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def kind(self) -> tuple[object, ...]:
        """The same for its counterpart in every other layer."""
        method = type(getattr(self.layer, "quant_method", None))
        parts = tuple(getattr(self.layer, "output_sizes", None) or ())
        return _NUMBER.sub("N", self.name), self.shape, parts, method


class WriteLog:
    """The writes to tensors while one model is built and loaded."""

    def __init__(self) -> None:
        self._writes: dict[StorageWeakRef, Writes] = defaultdict(set)
        self._watch = contextlib.ExitStack()
        self._slots: list[_Slot] = []
        self._reports: list[set[str] | None] = []

    def watching_writes(self) -> contextlib.ExitStack:
        """A dispatch mode would see every view too, and add seconds for a model of many experts."""
        # Loaders copy. A model's own code zeroes the padding and the biases that no checkpoint has.
        makers = {"Tensor.copy_": self._noting, "Tensor.zero_": self._noting}
        self._watch.enter_context(replace("watched_writes", makers))
        return self._watch

    def _noting(self, write: Callable[..., object]) -> Callable[..., object]:
        def note_and_write(target: torch.Tensor, *args: object, **kwargs: object) -> object:
            if _is_plain(target):
                self._writes[_storage_of(target)].add((target.storage_offset(), target.numel()))
            return write(target, *args, **kwargs)

        return note_and_write

    @contextlib.contextmanager
    def loading(self, model: torch.nn.Module) -> Iterator[None]:
        if not all(map(_is_plain, model.parameters())):
            self._watch.close()  # a tensor subclass recognises torch's methods by their identity
        self._slots = list(_slots_of(model))
        with self._watch:
            if hasattr(model, "load_weights"):
                makers = {"LlamaForCausalLM.load_weights": self._noting_names}
                live = {"LlamaForCausalLM": model}  # every model's class has this method
                self._watch.enter_context(replace("reported_weights", makers, on=live))
            yield

    def _noting_names(self, load: Callable[..., Iterable[str] | None]) -> Callable[..., object]:
        def load_and_note(*args: object, **kwargs: object) -> set[str] | None:
            names = load(*args, **kwargs)
            report = None if names is None else set(names)
            self._reports.append(report)
            return None if report is None else set(report)

        return load_and_note

    def gaps(self, model: torch.nn.Module) -> list[str]:
        """The parameters, or parts of them, that nothing filled.

        The list is also empty if the loader never called the model's code, as the dummy loader.
        """
        if not self._reports:
            return []
        current = dict(model.named_parameters(remove_duplicate=False))
        named = {name for report in self._reports for name in report or ()}
        named_ids = {id(current[name]) for name in named & current.keys()}

        def is_filled(slot: _Slot) -> bool:
            now = current.get(slot.name)
            is_swapped = now is None or not _is_plain(now) or _storage_of(now) != slot.storage
            # Small ones may be assigned, which only the model's report would tell.
            is_unknown = None in self._reports and len(slot.shape) < 2
            return slot.storage in self._writes or id(now) in named_ids or is_swapped or is_unknown

        filled = [slot for slot in self._slots if is_filled(slot)]
        most_written: Counter[object] = Counter()
        for slot in filled:
            most_written[slot.kind] = max(most_written[slot.kind], self._written(slot))
        missing = [
            slot.name
            for slot in self._slots
            if not is_filled(slot) and (slot.kind in most_written or _is_always_stored(slot))
        ]
        parts = (self._missing_part(model, slot, most_written[slot.kind]) for slot in filled)
        return [*missing, *filter(None, parts)]

    def _written(self, slot: _Slot) -> int:
        return min(sum(size for _, size in self._writes.get(slot.storage, ())), slot.shape.numel())

    def _missing_part(
        self, model: torch.nn.Module, slot: _Slot, in_other_layers: int
    ) -> str | None:
        written = self._written(slot)
        if not written or not hasattr(slot.layer, "quant_method"):
            return None
        if len(slot.shape) == 3:
            return self._missing_expert(slot)
        is_fused = isinstance(slot.layer, QKVParallelLinear | MergedColumnParallelLinear)
        if not is_fused or _borrows_keys(model, slot):
            return None
        expected = slot.shape.numel() if slot.is_main and _has_no_padding(slot) else in_other_layers
        return f"a part of {slot.name}" if written < expected else None

    def _missing_expert(self, slot: _Slot) -> str | None:
        if not hasattr(slot.layer, "local_num_experts"):
            return None
        experts, each = slot.shape[0], slot.shape[1:].numel()
        written: Counter[int] = Counter()
        for start, size in self._writes[slot.storage]:
            if size > each:
                return None  # the checkpoint has them in one tensor
            written[start // each] += size
        if any(written[expert] < max(written.values()) for expert in range(experts)):
            return f"an expert in {slot.name}"
        return None


def _is_plain(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or torch.nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout is torch.strided


def _storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _slots_of(model: torch.nn.Module) -> Iterator[_Slot]:
    for path, layer in model.named_modules():
        if isinstance(getattr(layer, "quant_method", None), BaseKVCacheMethod):
            continue  # its scales have defaults
        own = {n: p for n, p in layer.named_parameters(path, recurse=False) if _is_plain(p)}
        largest = max((parameter.numel() for parameter in own.values()), default=0)
        for name, parameter in own.items():
            size = parameter.numel()
            if size:
                yield _Slot(name, layer, parameter.shape, _storage_of(parameter), size == largest)


def _is_always_stored(slot: _Slot) -> bool:
    """Quantised formats differ in their extras, such as the order of groups and input scales."""
    method = getattr(slot.layer, "quant_method", None)
    if method is None:
        return slot.leaf in ("weight", "bias")  # a model may compute its other kinds by itself
    if slot.is_main:
        return True
    is_quantised_on_load = getattr(method, "uses_meta_device", False)
    return not is_quantised_on_load and bool(_NEVER_OPTIONAL.search(slot.leaf))


def _has_no_padding(slot: _Slot) -> bool:
    """True of query, key and value, and of gate and up. Other fusions may have an unused part."""
    if type(slot.layer) is MergedColumnParallelLinear:
        return len(set(slot.layer.output_sizes)) == 1
    return type(slot.layer) is QKVParallelLinear


def _borrows_keys(model: torch.nn.Module, slot: _Slot) -> bool:
    """A layer that reads another's KV cache needs no key or value of its own."""
    attention = model.get_submodule(".".join(slot.name.split(".")[:-2]))
    return any(getattr(part, "kv_sharing_target_layer_name", None) for part in attention.children())
