"""Forks the engine from this process, and does this process's slow work while the engine loads."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_worker.engine.patches.cpu_kv_cache import zero_the_kv_cache_lazily
from vllm_worker.engine.patches.engine_spawn import START_METHOD
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.system import environment

# The owner's choice, read before vLLM writes its own there.
_CHOSEN_METHOD = environment.shared(START_METHOD)


@contextlib.contextmanager
def forking_the_engine(
    config: VllmConfig, then_import: Sequence[str], on_launch: Callable[[], None]
) -> Iterator[None]:
    """Once the engine's processes exist, another thread may import modules and call `on_launch`."""
    parallel = config.parallel_config
    if _CHOSEN_METHOD in (None, "fork"):
        is_one_cpu = current_platform.is_cpu() and parallel.distributed_executor_backend == "uni"
        if parallel.numa_bind:
            # vLLM looks for this flag in sys.argv, where ours never is.
            environment.write({START_METHOD: "spawn"})
        elif is_one_cpu and replace("fork_on_cpu"):
            # The CPU platform asks for spawn to pin the threads of its workers. There are none.
            environment.write({START_METHOD: "fork"})
            zero_the_kv_cache_lazily()
    if parallel.data_parallel_size > 1:  # a second fork could catch the other thread in its work
        yield
        return
    with _while_the_engine_loads(config, then_import, on_launch):
        yield


@contextlib.contextmanager
def _while_the_engine_loads(
    config: VllmConfig, modules: Sequence[str], on_launch: Callable[[], None]
) -> Iterator[None]:
    """Moves slow work from before and after this process's wait for the engine into that wait."""
    chores: list[Callable[[], object]] = [lambda: _import_quietly(modules)]

    def later(copy_tokenizer: Callable[..., object]) -> Callable[..., object]:
        if config.model_config.is_multimodal_model:  # its warm-up uses the tokenizer in the wait
            return copy_tokenizer
        return lambda *args: chores.append(lambda: copy_tokenizer(*args))

    def working_during(wait_for_engine: Callable[..., None]) -> Callable[..., None]:
        def wait_and_work(*args: object, **kwargs: object) -> None:
            with ThreadPoolExecutor(1) as pool:
                work = [pool.submit(chore) for chore in (*chores, on_launch)]
                chores.clear()
                wait_for_engine(*args, **kwargs)
            for chore in work:
                chore.result()

        return wait_and_work

    makers = {"wait_for_engine_startup": working_during, "maybe_make_thread_pool": later}
    with replace("work_during_load", makers):
        yield
    for chore in chores:  # left over if vLLM never waited, or if the patch is off
        chore()


def _import_quietly(modules: Sequence[str]) -> None:
    for module in modules:
        # Whoever needs the module imports it again, and gets the error then.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
