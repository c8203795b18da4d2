"""Takes out of vLLM's start the work that serves nothing. Install it before what it patches loads.

The engine's processes inherit it, or get it from the plugin if they are spawned.
"""

import contextlib
import functools
import gc
import importlib
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from vllm_worker.engine.patches.import_hooks import around_import, defer_import, patch_module
from vllm_worker.system import environment

_HUMMING_HELPERS = "HUMMING_DISABLE_PARALLEL_BUILD"


@functools.cache
def install() -> None:
    _find_a_frames_module_by_name()
    # A sixth of vLLM's import, for a resampler that is not the default and a loss for training.
    defer_import("scipy.signal", "resample_poly", by="vllm.multimodal.audio")
    defer_import("scipy.optimize", "linear_sum_assignment", by="transformers.loss.loss_utils")
    around_import("humming", _without_helper_processes)
    around_import("vllm.v1.worker.gpu_worker", _freezing_imports)
    patch_module("vllm.utils.jit_monitor", _watch_tilelang_only_if_used)
    patch_module("vllm.utils.gc_utils", _keep_imports_frozen)


@contextlib.contextmanager
def importing_without_collections() -> Iterator[None]:
    """Imports make millions of objects and no garbage.

    Frozen, they are never walked again, which also keeps their pages shared with a fork.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _find_a_frames_module_by_name() -> None:
    """torch notes where each operator was defined, and Python searches all modules for that."""
    search = inspect.getmodule

    @functools.wraps(search)
    def getmodule(object: Any, _filename: str | None = None) -> ModuleType | None:
        if inspect.isframe(object):
            module = sys.modules.get(object.f_globals.get("__name__", ""))
            if getattr(module, "__dict__", None) is object.f_globals:
                return module
        return search(object, _filename)

    inspect.getmodule = getmodule


@contextlib.contextmanager
def _without_helper_processes(_: ModuleType) -> Iterator[None]:
    """vLLM imports Humming for every model, which starts two interpreters that import torch.

    They build its tools ahead of time. A model that needs those builds them on first use.
    """
    chosen = environment.shared(_HUMMING_HELPERS)
    environment.write({_HUMMING_HELPERS: chosen or "1"})
    try:
        yield
    finally:
        environment.write({_HUMMING_HELPERS: chosen})


@contextlib.contextmanager
def _freezing_imports(module: ModuleType) -> Iterator[None]:
    with importing_without_collections():
        yield
    load_model = module.Worker.load_model

    @functools.wraps(load_model)
    def load_after_imports(worker: Any, *args: Any, **kwargs: Any) -> Any:
        # The last moment to freeze: a frozen tensor that became garbage would keep its memory.
        with importing_without_collections(), contextlib.suppress(Exception):
            if worker.device.type == "cuda" and worker.vllm_config.attention_config.backend is None:
                importlib.import_module("flashinfer")  # as the choice of a backend soon would
        return load_model(worker, *args, **kwargs)

    module.Worker.load_model = load_after_imports


def _keep_imports_frozen(module: Any) -> None:
    """After a capture of graphs vLLM thaws all objects, and then walks them several times."""

    @contextlib.contextmanager
    def without_collections() -> Iterator[None]:
        was_enabled = gc.isenabled()
        gc.collect()
        gc.disable()  # a finalizer that ran during a capture could spoil the graph
        try:
            yield
        finally:
            gc.collect()
            if was_enabled:
                gc.enable()

    if environment.shared("VLLM_ENABLE_CUDAGRAPH_GC") is None:
        module.freeze_gc_for_cudagraph_capture = without_collections


def _watch_tilelang_only_if_used(module: Any) -> None:
    """vLLM imports TileLang after its warm-up only to warn of kernels that it compiles later."""
    if watch := getattr(module, "_setup_tilelang_jit_hook", None):
        module._setup_tilelang_jit_hook = lambda: "tilelang" in sys.modules and watch()
