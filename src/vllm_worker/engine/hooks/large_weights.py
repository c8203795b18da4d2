"""A model loader for weights that do not fit in the host's spare memory.

vLLM still maps the files and reads each tensor itself, so the values are those of a plain load.
This loader only has the next tensors read in large blocks, and frees the pages of earlier ones.
"""

import ctypes
import json
import logging
import mmap
import os
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.protocols import WeightSource
from vllm_worker.system.host_memory import spare_memory
from vllm_worker.system.read_window import ReadWindow, Span

logger = logging.getLogger(__name__)

Weights = Iterator[tuple[str, torch.Tensor]]

_LEAST_WIDTH, _MOST_WIDTH = 256 * 2**20, 2 * 2**30
_MADV_PAGEOUT = 21  # unlike MADV_DONTNEED, it keeps what was written to a private mapping


class WindowedLoader(DefaultModelLoader):  # type: ignore[misc]
    def _get_weights_iterator(self, source: WeightSource) -> Weights:
        weights: Weights = super()._get_weights_iterator(source)
        if not (replace("large_weights") and self._maps_shards_in_order(source)):
            return weights
        shards = [shard for shard in self.shards_of(source) if shard.endswith(".safetensors")]
        size, spare = sum(map(os.path.getsize, shards)), spare_memory()
        if size <= max(spare, _LEAST_WIDTH):
            return weights
        width = min(max(spare // 4, _LEAST_WIDTH), _MOST_WIDTH)
        logger.info(
            "%.1f GB of weights do not fit in spare memory, so they are read %.1f GB ahead",
            size / 1e9,
            width / 1e9,
        )
        spans = {
            source.prefix + name: span
            for name, span in _tensors_in(shards)
            if not weight_utils.should_skip_weight(name, self.local_expert_ids)
        }
        # Ranks share the page cache, and one of them may be a little behind this one.
        kept = width if get_world_group().world_size > 1 else 0
        return through_window(weights, spans, width, kept)

    def shards_of(self, source: WeightSource) -> list[str]:
        shards = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )[1]
        return sorted(shards, key=weight_utils._natural_sort_key)

    def _maps_shards_in_order(self, source: WeightSource) -> bool:
        """Not if the owner has chosen another way to read them."""
        config = self.load_config
        return os.path.isdir(source.model_or_path) and not (
            config.safetensors_load_strategy
            or config.model_loader_extra_config.get("enable_multithread_load")
            or getattr(config, "shuffle_safetensors_files", False)
        )


def _tensors_in(shards: Sequence[str]) -> Iterator[tuple[str, Span]]:
    """In the order in which vLLM takes them: by name within each shard."""
    for shard in shards:
        with open(shard, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
        for name in sorted(header.keys() - {"__metadata__"}):
            start, end = header[name]["data_offsets"]
            yield name, Span(shard, data_start + start, end - start)


def through_window(weights: Weights, spans: dict[str, Span], width: int, kept: int) -> Weights:
    """Pages more than `kept` bytes behind the tensor that is being loaded are freed."""
    starts, total = {}, 0
    for name, span in spans.items():
        starts[name] = total
        total += span.size
    loaded: deque[tuple[int, torch.Tensor]] = deque()
    with ReadWindow(spans.values(), width) as window:

        def release_before(position: int) -> None:
            while loaded and loaded[0][0] <= position:
                _unmap_pages(loaded.popleft()[1])
            window.release_before(position)

        for name, tensor in weights:
            if name in spans:
                end = starts[name] + spans[name].size
                window.move_to(starts[name], end)
                release_before(starts[name] - kept)
                loaded.append((end, tensor))
            yield name, tensor
        release_before(total - kept)


def _unmap_pages(tensor: torch.Tensor) -> None:
    """The tensor stays valid: a page that is touched again is read again."""
    start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
    size = tensor.data_ptr() + tensor.nbytes - start
    if tensor.is_cpu:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)
