"""Tracks whether it is safe to fork this process. A user's threads or use of CUDA make it unsafe.

A fork keeps the locks that other threads hold and loses the threads, so it can hang for good.
"""

import multiprocessing.spawn
import os
import sys
import threading

import psutil

_hazards: list[str] = []


def hazard() -> str | None:
    """Why children must be spawned, if they must."""
    return _hazards[0] if _hazards else None


def note_hazard(reason: str) -> None:
    _hazards.append(reason)


def has_other_threads() -> bool:
    if threading.active_count() > 1:
        return True
    process = psutil.Process()
    if process.num_threads() > 1:
        # OpenBLAS, which numpy loads, has threads, but ends them whenever the process forks.
        child = os.fork()
        if child == 0:
            os._exit(0)
        os.waitpid(child, 0)
    return bool(process.num_threads() > 1)


def keep_main_from_spawned_children() -> None:
    """Stops Python from running the user's file again in each spawned child, loading all it loads.

    A file that imports vLLM is still run, since it may register models that the engine needs.
    """
    if "vllm" in sys.modules:
        return
    prepare = multiprocessing.spawn.get_preparation_data

    def without_main(name: str) -> dict[str, object]:
        return {key: value for key, value in prepare(name).items() if "init_main" not in key}

    multiprocessing.spawn.get_preparation_data = without_main


def is_being_spawned() -> bool:
    """True while a spawned child runs the user's file, which may lack a `__main__` guard."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))
