"""Every reach into vLLM's internals. All are for speed, and none applies to an untested version."""

import contextlib
import functools
import importlib
import inspect
import mmap
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import vllm
from vllm.config.compilation import PassConfig
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

from vllm_worker.engine.cuda_state import is_cuda_open
from vllm_worker.engine.versions import is_tested

_ENABLED = is_tested(vllm.__version__)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = inspect.getattr_static(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def inspecting_models_cheaply(
    *, in_process: bool = False
) -> contextlib.AbstractContextManager[None]:
    """On a cache miss, vLLM inspects a model class in a new interpreter that imports it all again.

    It does so to keep CUDA closed in this process, which a fork achieves as well.
    """
    if not _ENABLED:
        return contextlib.nullcontext()
    registry._try_inspect_model_cls.cache_clear()  # a failed start may have read a stale entry
    if in_process or current_platform.is_cpu() or is_cuda_open():
        return _replaced(registry, "_run_in_subprocess", lambda work: work())
    stock = registry._run_in_subprocess
    return _replaced(registry, "_run_in_subprocess", lambda work: _in_fork(work, stock))


def sizing_fusion_without_cuda() -> contextlib.AbstractContextManager[None]:
    """For tensor parallelism on Hopper and later, vLLM reads a table of sizes from a module.

    Before 0.35 that module imports FlashInfer, which opens CUDA. So a fork reads the table.
    """
    name = "default_fi_allreduce_fusion_max_size_mb"
    if not _ENABLED or not hasattr(PassConfig, name) or is_cuda_open():
        return contextlib.nullcontext()
    read = getattr(PassConfig, name)
    in_fork = functools.cache(lambda: _in_fork(read, lambda again: again()))
    return _replaced(PassConfig, name, staticmethod(in_fork))


def _in_fork(work: Callable[[], Any], stock: Callable[[Any], Any]) -> Any:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=lambda: writer.send(work()))
    child.start()
    writer.close()
    try:
        return reader.recv()
    except EOFError:
        return stock(work)  # fails with vLLM's own report, if the fork was not to blame
    finally:
        child.join()


@contextlib.contextmanager
def forking_the_engine(
    config: Any, start_method: str | None, then_import: Sequence[str]
) -> Iterator[None]:
    """Fork the engine from this process's imports, and load the app's while it loads weights."""
    parallel = config.parallel_config
    if not _ENABLED or start_method not in (None, "fork"):
        yield
        return
    if parallel.numa_bind:
        # vLLM looks for this flag in sys.argv, where ours never is.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    elif current_platform.is_cpu() and parallel.distributed_executor_backend == "uni":
        # The CPU platform asks for spawn to pin the threads of worker processes. There are none.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        _zero_the_kv_cache_lazily()
    if parallel.data_parallel_size > 1:  # a second fork could catch the chores' thread mid-way
        yield
        return

    with _while_the_engine_loads(config, then_import):
        yield


@functools.cache
def _zero_the_kv_cache_lazily() -> None:
    """Writing gigabytes of zeros takes seconds on a CPU. Fresh pages are zero, and cost nothing."""
    from vllm.v1.worker import utils

    allocate, zeros = utils.allocate_kv_cache, torch.zeros

    def fresh_pages(*size: Any, **options: Any) -> Any:
        if len(size) != 1 or not isinstance(size[0], int) or options.get("dtype") != torch.int8:
            return zeros(*size, **options)
        return torch.frombuffer(mmap.mmap(-1, size[0], mmap.MAP_PRIVATE), dtype=torch.int8)

    def allocate_lazily(*args: Any, **kwargs: Any) -> Any:
        with _replaced(torch, "zeros", fresh_pages):
            return allocate(*args, **kwargs)

    utils.allocate_kv_cache = allocate_lazily


@contextlib.contextmanager
def _while_the_engine_loads(config: Any, modules: Sequence[str]) -> Iterator[None]:
    """Moves this process's slow chores from before and after its wait for the engine into it."""
    from vllm.renderers import base, hf
    from vllm.v1.engine import utils

    renderer = base if hasattr(base, "maybe_make_thread_pool") else hf  # hf before 0.35
    wait_for_engine, copy_tokenizer = utils.wait_for_engine_startup, renderer.maybe_make_thread_pool
    chores: list[Callable[[], Any]] = [lambda: _import_quietly(modules)]

    def copy_tokenizer_later(*args: Any) -> None:
        chores.append(lambda: copy_tokenizer(*args))

    def wait_and_work(*args: Any, **kwargs: Any) -> None:
        with ThreadPoolExecutor(1) as pool:
            work = [pool.submit(chore) for chore in chores]
            chores.clear()
            wait_for_engine(*args, **kwargs)
        for chore in work:
            chore.result()

    # A multimodal model's warm-up already uses the tokenizer during the wait.
    copier = copy_tokenizer if config.model_config.is_multimodal_model else copy_tokenizer_later
    with (
        _replaced(utils, "wait_for_engine_startup", wait_and_work),
        _replaced(renderer, "maybe_make_thread_pool", copier),
    ):
        yield
    for chore in chores:  # an executor that never waited
        chore()


def _import_quietly(modules: Sequence[str]) -> None:
    for module in modules:
        # Whoever needs the module imports it again, and gets the error then.
        with contextlib.suppress(Exception):
            importlib.import_module(module)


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
