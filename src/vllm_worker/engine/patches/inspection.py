"""Makes it cheap for vLLM to inspect a model's class and the GPU while it configures itself."""

import contextlib
import functools
from collections.abc import Callable, Sequence

from vllm.model_executor.models import registry
from vllm.platforms import current_platform

from vllm_worker.engine.patches.engine_spawn import reason_to_spawn
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.errors import WorkerError
from vllm_worker.system.child_process import Child

Work = Callable[[], object]
Runner = Callable[[Work], object]


def inspecting_models_cheaply(
    *, in_process: bool = False
) -> contextlib.AbstractContextManager[object]:
    """On a cache miss, vLLM inspects a model class in a new interpreter that imports it all again.

    It does so to keep CUDA closed in this process, which a fork achieves as well.
    """

    def cheaper_than(stock: Runner) -> Runner:
        registry._try_inspect_model_cls.cache_clear()  # a failed start may have read a stale entry
        if in_process or current_platform.is_cpu() or reason_to_spawn():
            return lambda work: work()
        return lambda work: _in_fork(work, stock)

    return replace("model_inspection", {"_run_in_subprocess": cheaper_than})


def sizing_fusion_without_cuda() -> contextlib.AbstractContextManager[object]:
    """For tensor parallelism on Hopper and later, vLLM reads a table of sizes from a module.

    Before 0.35 that module imports FlashInfer, which opens CUDA. So a fork reads the table.
    """
    if reason_to_spawn():
        return contextlib.nullcontext()

    def once_in_fork(read: Work) -> Work:
        return functools.cache(lambda: _in_fork(read, lambda again: again()))

    makers = {"PassConfig.default_fi_allreduce_fusion_max_size_mb": once_in_fork}
    return replace("fusion_sizes", makers)


def _in_fork(work: Work, stock: Runner) -> object:
    try:
        return Child[object]("inspects the model", lambda report: report(work())).result()
    except WorkerError:
        return stock(work)  # fails with vLLM's own report, if the fork was not to blame


def inspect_architectures(names: Sequence[str]) -> int:
    """Fills vLLM's model-inspection cache, for all architectures if none is named."""
    models = registry.ModelRegistry.models
    inspected = 0
    with inspecting_models_cheaply(in_process=True):
        for name in names or list(models):
            # Some classes need a GPU or an optional package, and are inspected at start instead.
            with contextlib.suppress(Exception):
                models[name].inspect_model_cls()
                inspected += 1
    return inspected
