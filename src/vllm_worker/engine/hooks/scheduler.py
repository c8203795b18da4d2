"""The scheduler that the engine is given (--scheduler-cls), on top of vLLM's or the owner's.

It keeps the last few places in a batch from jobs with many sequences, so that a small job can
always start at once.
"""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from vllm.config import VllmConfig

from vllm_worker.engine import plugin
from vllm_worker.engine.hooks.class_names import base_named_by, qualified_name
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.patches.spare_places import SHARES_ENGINE, spare_of
from vllm_worker.system import environment

_GRAMMAR_THREADS = 8


def name_of_scheduler(chosen: str | None) -> str:
    """`chosen` is from the finished config, since some models set a scheduler of their own."""
    return qualified_name(__name__, chosen or "")


def __getattr__(attribute: str) -> Callable[..., object]:
    chosen = base_named_by(attribute)
    plugin.require_loaded()

    def new_scheduler(vllm_config: VllmConfig, **options: object) -> object:
        from vllm.v1.core.sched.scheduler import Scheduler

        # vLLM itself says which class it would have used. That depends on async scheduling.
        without_ours = copy.copy(vllm_config.scheduler_config)
        without_ours.scheduler_cls = chosen or None
        base = without_ours.get_scheduler_cls()
        # A scheduler that the owner wrote from scratch has none of the state that ours works on.
        extended = _with_spare_places(base) if issubclass(base, Scheduler) else base
        return extended(vllm_config=vllm_config, **options)

    return new_scheduler


def _with_spare_places(base: type) -> type:
    class SparingScheduler(base):  # type: ignore[misc]
        max_num_active_reqs: int

        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **options)
            is_shared = environment.shared(SHARES_ENGINE)
            self._keeps_places = bool(is_shared and replace("spare_places", on={"Scheduler": self}))
            if not self.vllm_config.model_config.skip_tokenizer_init:
                replace(
                    "grammar_threads",
                    {"StructuredOutputManager.executor": _with_more_threads},
                    on={"StructuredOutputManager": options.get("structured_output_manager")},
                )

        def schedule(self, *args: object, **options: object) -> object:
            if not (self._keeps_places and self.waiting):
                return super().schedule(*args, **options)
            places = self.max_num_active_reqs
            is_bulk_next = self.waiting.peek_request().priority > 0
            for_the_next = 0 if is_bulk_next else min(places, len(self.running) + 1)
            self.max_num_active_reqs = max(places - spare_of(places), for_the_next)
            try:
                return super().schedule(*args, **options)
            finally:
                self.max_num_active_reqs = places

    return SparingScheduler


def _with_more_threads(pool: ThreadPoolExecutor) -> ThreadPoolExecutor:
    """On a host with few cores, vLLM has one thread to compile the grammars of all jobs."""
    return pool if pool._max_workers >= _GRAMMAR_THREADS else ThreadPoolExecutor(_GRAMMAR_THREADS)
