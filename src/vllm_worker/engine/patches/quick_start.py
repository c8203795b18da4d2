"""Takes needless work out of vLLM's start. Install it before the modules that it patches load.

The engine's processes inherit it, or get it from the plugin if they are spawned.
"""

import contextlib
import functools
import gc
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

from vllm_worker.engine.patches.import_hooks import after_import, around_import, defer_import
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.protocols import Worker
from vllm_worker.engine.versions import release_of, vllm_version
from vllm_worker.system import environment

_INDUCTOR = "torch._inductor.lowering"
_HUMMING_HELPERS = "HUMMING_DISABLE_PARALLEL_BUILD"


@functools.cache
def install() -> None:
    if replace("lighter_imports"):
        # A sixth of vLLM's import, for a resampler that is not the default and a loss for training.
        defer_import("scipy.signal", "resample_poly", by="vllm.multimodal.audio")
        defer_import("scipy.optimize", "linear_sum_assignment", by="transformers.loss.loss_utils")
        around_import("humming", _without_helper_processes)
        around_import("vllm.v1.worker.gpu_worker", lambda _: importing_without_collections())
        if release_of(vllm_version()) <= (0, 32):
            around_import("vllm.env_override", _without_inductor)
    replace("module_of_frame", {"getmodule": _finding_frames_by_name})
    replace("frozen_imports", {"Worker.load_model": _freezing_imports_first}, at_import=True)
    replace("unused_tilelang", {"_setup_tilelang_jit_hook": _only_if_imported}, at_import=True)
    if environment.shared("VLLM_ENABLE_CUDAGRAPH_GC") is None:
        makers = {"freeze_gc_for_cudagraph_capture": lambda _: _capturing_without_collections}
        replace("frozen_after_capture", makers, at_import=True)


@contextlib.contextmanager
def importing_without_collections() -> Iterator[None]:
    """Imports make millions of objects and no garbage.

    Once they are frozen, the garbage collector never visits them again. That also keeps their
    memory pages shared with a fork.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _finding_frames_by_name(search: Callable[..., object]) -> Callable[..., object]:
    """torch notes where each operator was defined, and Python searches all modules for that."""

    @functools.wraps(search)
    def getmodule(object: object, _filename: str | None = None) -> object:
        if inspect.isframe(object):
            module = sys.modules.get(object.f_globals.get("__name__", ""))
            if getattr(module, "__dict__", None) is object.f_globals:
                return module
        return search(object, _filename)

    return getmodule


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
def _without_inductor(overrides: ModuleType) -> Iterator[None]:
    """vLLM imports a tenth of all its modules only to adjust one list of torch's compiler.

    It does without them if they cannot be imported, so that is put off until they are needed.
    """
    is_hidden = _INDUCTOR not in sys.modules
    if is_hidden:
        sys.modules[_INDUCTOR] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules[_INDUCTOR]
    if replace("late_inductor"):
        after_import("torch._inductor.graph", overrides._patch_inductor_fallback_allow_list)


def _freezing_imports_first(load_model: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(load_model)
    def load_after_imports(worker: Worker, *args: object, **kwargs: object) -> object:
        # The last moment to freeze: a frozen tensor that became garbage would keep its memory.
        with importing_without_collections(), contextlib.suppress(Exception):
            if worker.device.type == "cuda" and worker.vllm_config.attention_config.backend is None:
                importlib.import_module("flashinfer")  # as the choice of a backend soon would
        return load_model(worker, *args, **kwargs)

    return load_after_imports


@contextlib.contextmanager
def _capturing_without_collections() -> Iterator[None]:
    """vLLM's own version unfreezes all objects after a capture of CUDA graphs, and visits them."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()  # a finalizer that ran during a capture could spoil the graph
    try:
        yield
    finally:
        gc.collect()
        if was_enabled:
            gc.enable()


def _only_if_imported(watch_tilelang: Callable[[], None]) -> Callable[[], None]:
    """vLLM imports TileLang after its warm-up only to warn of kernels that it compiles later."""
    return lambda: watch_tilelang() if "tilelang" in sys.modules else None
