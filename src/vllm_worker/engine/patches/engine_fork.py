"""Forks the engine from this process's imports, and does this process's chores while it loads."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm.platforms import current_platform

from vllm_worker.engine.patches.cpu_kv_cache import zero_the_kv_cache_lazily
from vllm_worker.engine.patches.engine_spawn import START_METHOD
from vllm_worker.engine.patches.unlisted import SHORTCUTS_APPLY, replaced
from vllm_worker.system import environment

# The owner's choice, read before vLLM writes its own there.
_CHOSEN_METHOD = environment.shared(START_METHOD)


@contextlib.contextmanager
def forking_the_engine(
    config: Any, then_import: Sequence[str], on_launch: Callable[[], None]
) -> Iterator[None]:
    """`on_launch` is called, in another thread, once the engine's processes exist, if at all."""
    parallel = config.parallel_config
    if not SHORTCUTS_APPLY:
        yield
        return
    if _CHOSEN_METHOD in (None, "fork"):
        if parallel.numa_bind:
            # vLLM looks for this flag in sys.argv, where ours never is.
            environment.write({START_METHOD: "spawn"})
        elif current_platform.is_cpu() and parallel.distributed_executor_backend == "uni":
            # The CPU platform asks for spawn to pin the threads of its workers. There are none.
            environment.write({START_METHOD: "fork"})
            zero_the_kv_cache_lazily()
    if parallel.data_parallel_size > 1:  # a second fork could catch the chores' thread mid-way
        yield
        return
    with _while_the_engine_loads(config, then_import, on_launch):
        yield


@contextlib.contextmanager
def _while_the_engine_loads(
    config: Any, modules: Sequence[str], on_launch: Callable[[], None]
) -> Iterator[None]:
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
            work = [pool.submit(chore) for chore in (*chores, on_launch)]
            chores.clear()
            wait_for_engine(*args, **kwargs)
        for chore in work:
            chore.result()

    # A multimodal model's warm-up already uses the tokenizer during the wait.
    copier = copy_tokenizer if config.model_config.is_multimodal_model else copy_tokenizer_later
    with (
        replaced(utils, "wait_for_engine_startup", wait_and_work),
        replaced(renderer, "maybe_make_thread_pool", copier),
    ):
        yield
    for chore in chores:  # an executor that never waited
        chore()


def _import_quietly(modules: Sequence[str]) -> None:
    for module in modules:
        # Whoever needs the module imports it again, and gets the error then.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
