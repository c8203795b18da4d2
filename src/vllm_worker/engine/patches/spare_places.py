"""Keeps the engine's last places from jobs of many sequences, so a small job starts at once."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm_worker.engine.patches.import_hooks import patch_module
from vllm_worker.system import environment

# Set unless the owner has chosen a scheduling policy. Any priority above 0 then marks bulk work.
SHARES_ENGINE = "_WORKER_SHARES_ENGINE"
SPARE_PLACES = 2
_GRAMMAR_THREADS = 8


@functools.cache
def install() -> None:
    patch_module("vllm.v1.core.sched.scheduler", _keep_places)
    patch_module("vllm.v1.structured_output", _compile_side_by_side)


def spare_of(places: int) -> int:
    return SPARE_PLACES if places >= 64 else 1 if places >= 8 else 0


def _keep_places(module: Any) -> None:
    schedule = module.Scheduler.schedule

    def schedule_with_spare(self: Any, *args: Any, **kwargs: Any) -> Any:
        places = self.max_num_active_reqs
        if not (self.waiting and environment.shared(SHARES_ENGINE)):
            return schedule(self, *args, **kwargs)
        is_bulk_next = self.waiting.peek_request().priority > 0
        for_the_next = 0 if is_bulk_next else min(places, len(self.running) + 1)
        self.max_num_active_reqs = max(places - spare_of(places), for_the_next)
        try:
            return schedule(self, *args, **kwargs)
        finally:
            self.max_num_active_reqs = places

    module.Scheduler.schedule = schedule_with_spare


def _compile_side_by_side(module: Any) -> None:
    """On a host with few cores, vLLM has one thread for all jobs' grammars."""

    def pool(max_workers: int) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(max(max_workers, _GRAMMAR_THREADS))

    module.ThreadPoolExecutor = pool
