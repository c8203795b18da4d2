"""A loader that takes each shard as it lands. store/arrival.py says how the view shows that."""

import functools
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

from vllm.model_executor import model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import _natural_sort_key

from vllm_worker.engine.plugin import DOWNLOADER, VIEW
from vllm_worker.system import environment
from vllm_worker.system.processes import has_ended

_POLL_SECONDS = 0.01


def _wait_for(shard: str) -> None:
    while not os.path.islink(shard):
        if has_ended(environment.shared(DOWNLOADER) or "") and not os.path.islink(shard):
            raise RuntimeError(f"The download ended without {os.path.basename(shard)}.")
        time.sleep(_POLL_SECONDS)


class ArrivingLoader(DefaultModelLoader):  # type: ignore[misc]
    _only: str | None = None

    def _prepare_weights(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        folder, shards, *rest = super()._prepare_weights(*args, **kwargs)
        return folder, [self._only] if self._only else shards, *rest

    def _get_weights_iterator(self, source: Any) -> Iterator[Any]:
        if source.model_or_path != environment.shared(VIEW):
            yield from super()._get_weights_iterator(source)
            return
        shards = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )[1]
        shards.sort(key=_natural_sort_key)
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

    def _needs_all_at_once(self, source: Any) -> bool:
        return bool(
            source.is_unused_weight
            or self._encoder_only_lm_prefixes
            or self.load_config.safetensors_load_strategy == "torchao"
        )


@functools.cache
def register() -> None:
    """Under vLLM's own names, so that nothing else which goes by the load format changes."""
    log = logging.getLogger(model_loader.__name__)
    log.disabled = True  # it would warn of each name
    try:
        for name in ("auto", "hf", "safetensors", "mistral"):
            if model_loader._LOAD_FORMAT_TO_MODEL_LOADER[name] is DefaultModelLoader:
                model_loader.register_model_loader(name)(ArrivingLoader)
    finally:
        log.disabled = False
