"""Keeps what vLLM asks of models and GPUs while it configures from costing a second import."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from vllm.config.compilation import PassConfig
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

from vllm_worker.engine.patches.engine_spawn import reason_to_spawn
from vllm_worker.engine.patches.unlisted import SHORTCUTS_APPLY, replaced
from vllm_worker.errors import WorkerError
from vllm_worker.system.child_process import Child


def inspecting_models_cheaply(
    *, in_process: bool = False
) -> contextlib.AbstractContextManager[None]:
    """On a cache miss, vLLM inspects a model class in a new interpreter that imports it all again.

    It does so to keep CUDA closed in this process, which a fork achieves as well.
    """
    if not SHORTCUTS_APPLY:
        return contextlib.nullcontext()
    registry._try_inspect_model_cls.cache_clear()  # a failed start may have read a stale entry
    if in_process or current_platform.is_cpu() or reason_to_spawn():
        return replaced(registry, "_run_in_subprocess", lambda work: work())
    stock = registry._run_in_subprocess
    return replaced(registry, "_run_in_subprocess", lambda work: _in_fork(work, stock))


def sizing_fusion_without_cuda() -> contextlib.AbstractContextManager[None]:
    """For tensor parallelism on Hopper and later, vLLM reads a table of sizes from a module.

    Before 0.35 that module imports FlashInfer, which opens CUDA. So a fork reads the table.
    """
    name = "default_fi_allreduce_fusion_max_size_mb"
    if not SHORTCUTS_APPLY or not hasattr(PassConfig, name) or reason_to_spawn():
        return contextlib.nullcontext()
    read = getattr(PassConfig, name)
    in_fork = functools.cache(lambda: _in_fork(read, lambda again: again()))
    return replaced(PassConfig, name, staticmethod(in_fork))


def _in_fork(work: Callable[[], Any], stock: Callable[[Any], Any]) -> Any:
    try:
        return Child[object]("inspects the model", lambda report: report(work())).result()
    except WorkerError:
        return stock(work)  # fails with vLLM's own report, if the fork was not to blame


def inspect_architectures(names: Sequence[str]) -> int:
    """Fill vLLM's model-inspection cache, for all architectures if none is named."""
    models = registry.ModelRegistry.models
    inspected = 0
    with inspecting_models_cheaply(in_process=True):
        for name in names or list(models):
            # Some classes need a GPU or an optional package, and are inspected at start instead.
            with contextlib.suppress(Exception):
                models[name].inspect_model_cls()
                inspected += 1
    return inspected
