"""A model loader that reads each shard as soon as it has been downloaded.

A shard that has arrived is a link in the model's folder, and one that has not is a plain file
with only its header. store/arrival.py keeps the folder that way.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from vllm_worker.engine.hooks.large_weights import WindowedLoader
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.plugin import DOWNLOADER, VIEW
from vllm_worker.engine.protocols import WeightSource
from vllm_worker.system import environment
from vllm_worker.system.processes import has_ended

_POLL_SECONDS = 0.01


def _wait_for(shard: str) -> None:
    while not os.path.islink(shard):
        if has_ended(environment.shared(DOWNLOADER) or "") and not os.path.islink(shard):
            raise RuntimeError(f"The download ended without {os.path.basename(shard)}.")
        time.sleep(_POLL_SECONDS)


class ArrivingLoader(WindowedLoader):
    _only: str | None = None  # the one shard that vLLM is told of, while it opens that

    def load_weights(self, *args: object, **options: object) -> object:
        if not replace("arriving_weights"):
            for shard in Path(environment.shared(VIEW) or "").rglob("*.safetensors"):
                _wait_for(str(shard))
        return super().load_weights(*args, **options)

    def _prepare_weights(self, *args: object, **options: object) -> tuple[object, ...]:
        folder, shards, *rest = super()._prepare_weights(*args, **options)
        return folder, [self._only] if self._only else shards, *rest

    def _get_weights_iterator(self, source: WeightSource) -> Iterator[tuple[str, torch.Tensor]]:
        is_ours = source.model_or_path == environment.shared(VIEW)
        if not is_ours or not replace("arriving_weights"):
            yield from super()._get_weights_iterator(source)
            return
        shards = self.shards_of(source)
        if all(map(os.path.islink, shards)) or self._needs_all_at_once(source):
            for shard in shards:
                _wait_for(shard)
            yield from super()._get_weights_iterator(source)
            return
        for shard in shards:
            _wait_for(shard)
            self._only = shard
            try:
                weights = super()._get_weights_iterator(source)
            finally:
                self._only = None
            yield from weights

    def _needs_all_at_once(self, source: WeightSource) -> bool:
        return bool(
            source.is_unused_weight
            or self._encoder_only_lm_prefixes
            or self.load_config.safetensors_load_strategy == "torchao"
        )
