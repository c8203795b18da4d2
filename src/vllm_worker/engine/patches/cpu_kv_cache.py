"""Spares a start on the CPU from zeroing its KV cache."""

import functools
import mmap
from collections.abc import Callable

import torch

from vllm_worker.engine.patches.replacing import replace


@functools.cache
def zero_the_kv_cache_lazily() -> None:
    """Writing gigabytes of zeros takes seconds on a CPU. Fresh pages are zero, and cost nothing."""
    replace("lazy_kv_cache", {"allocate_kv_cache": _allocating_lazily})


def _allocating_lazily(allocate: Callable[..., object]) -> Callable[..., object]:
    def allocate_lazily(*args: object, **kwargs: object) -> object:
        with replace("fresh_pages", {"zeros": _from_fresh_pages}):
            return allocate(*args, **kwargs)

    return allocate_lazily


def _from_fresh_pages(zeros: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def fresh_pages(*size: object, **options: object) -> torch.Tensor:
        if len(size) != 1 or not isinstance(size[0], int) or options.get("dtype") != torch.int8:
            return zeros(*size, **options)
        return torch.frombuffer(mmap.mmap(-1, size[0], mmap.MAP_PRIVATE), dtype=torch.int8)

    return fresh_pages
