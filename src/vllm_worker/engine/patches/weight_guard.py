"""Refuses a model with a parameter that no tensor filled. It would run on whatever memory held.

vLLM's own check leaves out every linear layer, the embeddings, the head and all quantised models.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from vllm_worker.engine.patches.import_hooks import patch_module

UNFILLED = "The weights have no tensor for"
_NAMES_SHOWN = 5


@functools.cache
def install() -> None:
    patch_module("vllm.model_executor.model_loader.base_loader", _guard)


def _guard(module: Any) -> None:
    load_model = module.BaseModelLoader.load_model

    @functools.wraps(load_model)
    def load_and_check(
        loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kw: Any
    ) -> Any:
        # A draft borrows layers of its target, which also checks every token that it proposes.
        is_draft = model_config is not vllm_config.model_config or model_config.runner == "draft"
        if is_draft or getattr(loader, "enable_weights_track", None) is False:
            return load_model(loader, vllm_config, model_config, *args, **kw)
        with _checking(loader):
            return load_model(loader, vllm_config, model_config, *args, **kw)

    module.BaseModelLoader.load_model = load_and_check


@contextlib.contextmanager
def _checking(loader: Any) -> Iterator[None]:
    from vllm_worker.engine.filled_parameters import Filling

    filling, load_weights = Filling(), loader.load_weights

    def load_and_check(model: Any, *args: Any, **kwargs: Any) -> None:
        with filling.loading(model):
            load_weights(model, *args, **kwargs)
        if gaps := filling.gaps(model):
            more = f" and {len(gaps) - _NAMES_SHOWN} more" if len(gaps) > _NAMES_SHOWN else ""
            raise ValueError(f"{UNFILLED} {', '.join(gaps[:_NAMES_SHOWN])}{more}.")

    loader.load_weights = load_and_check
    try:
        with filling.watching_writes():
            yield
    finally:
        del loader.load_weights
