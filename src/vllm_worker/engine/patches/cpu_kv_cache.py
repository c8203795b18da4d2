"""Spares a start on the CPU from zeroing its KV cache."""

import functools
import mmap
from typing import Any

import torch

from vllm_worker.engine.patches.unlisted import replaced


@functools.cache
def zero_the_kv_cache_lazily() -> None:
    """Writing gigabytes of zeros takes seconds on a CPU. Fresh pages are zero, and cost nothing."""
    from vllm.v1.worker import utils

    allocate, zeros = utils.allocate_kv_cache, torch.zeros

    def fresh_pages(*size: Any, **options: Any) -> Any:
        if len(size) != 1 or not isinstance(size[0], int) or options.get("dtype") != torch.int8:
            return zeros(*size, **options)
        return torch.frombuffer(mmap.mmap(-1, size[0], mmap.MAP_PRIVATE), dtype=torch.int8)

    def allocate_lazily(*args: Any, **kwargs: Any) -> Any:
        with replaced(torch, "zeros", fresh_pages):
            return allocate(*args, **kwargs)

    utils.allocate_kv_cache = allocate_lazily
