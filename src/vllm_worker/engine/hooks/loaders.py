"""Registers a subclass of each of vLLM's model loaders, which refuses a model with missing weights.

A parameter that no tensor filled would run on whatever the memory held. vLLM's own check leaves
out every linear layer, the embeddings, the head and all quantised models.
"""

import functools
import logging

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor import model_loader

from vllm_worker.engine import plugin
from vllm_worker.engine.faults import UNFILLED
from vllm_worker.engine.filled_parameters import WriteLog
from vllm_worker.engine.hooks.arriving_weights import ArrivingLoader
from vllm_worker.engine.hooks.large_weights import WindowedLoader
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.system import environment

_NAMES_SHOWN = 5
_MAPPED_FORMATS = ("auto", "hf", "safetensors", "mistral")


@functools.cache
def register_loaders() -> None:
    """They keep vLLM's names, so that nothing else that depends on the load format changes."""
    replace("checked_loaders")
    ours = ArrivingLoader if environment.shared(plugin.VIEW) else WindowedLoader
    log = logging.getLogger(model_loader.__name__)
    log.disabled = True  # vLLM would warn about each name that is registered again
    try:
        for name, loader in list(model_loader._LOAD_FORMAT_TO_MODEL_LOADER.items()):
            is_default = name in _MAPPED_FORMATS and loader is model_loader.DefaultModelLoader
            model_loader.register_model_loader(name)(_checked(ours if is_default else loader))
    finally:
        log.disabled = False


@functools.cache
def _checked(base: type) -> type:
    class CheckedLoader(base):  # type: ignore[misc]
        _write_log: WriteLog | None = None

        def load_model(
            self,
            vllm_config: VllmConfig,
            model_config: ModelConfig,
            *args: object,
            **options: object,
        ) -> torch.nn.Module:
            # A draft model borrows layers from its target, which also checks each of its tokens.
            is_main = model_config is vllm_config.model_config and model_config.runner != "draft"
            if not is_main or getattr(self, "enable_weights_track", None) is False:
                return super().load_model(vllm_config, model_config, *args, **options)
            self._write_log = WriteLog()
            try:
                with self._write_log.watching_writes():
                    return super().load_model(vllm_config, model_config, *args, **options)
            finally:
                self._write_log = None

        def load_weights(self, model: torch.nn.Module, *args: object, **options: object) -> object:
            if self._write_log is None:
                return super().load_weights(model, *args, **options)
            with self._write_log.loading(model):
                result = super().load_weights(model, *args, **options)
            _refuse_any(self._write_log.gaps(model))
            return result

    return CheckedLoader


def _refuse_any(gaps: list[str]) -> None:
    if gaps:
        more = f" and {len(gaps) - _NAMES_SHOWN} more" if len(gaps) > _NAMES_SHOWN else ""
        raise ValueError(f"{UNFILLED} {', '.join(gaps[:_NAMES_SHOWN])}{more}.")
