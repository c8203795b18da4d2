"""A stat logger, through which vLLM tells the worker of each step that the engine makes."""

from dataclasses import dataclass

from vllm.v1.metrics.loggers import StatLoggerBase

from vllm_worker.engine.protocols import SchedulerStats


@dataclass
class Progress:
    steps: int = 0
    waiting: int = 0  # the requests that the scheduler had not started at its last step


def step_counter(progress: Progress) -> type:
    """vLLM takes a class, and makes an instance of it for each engine."""

    class StepCounter(StatLoggerBase):  # type: ignore[misc]
        def __init__(self, *args: object, **options: object) -> None:
            pass

        def record(
            self, scheduler_stats: SchedulerStats | None, *args: object, **options: object
        ) -> None:
            progress.steps += 1
            if scheduler_stats:
                progress.waiting = scheduler_stats.num_waiting_reqs

        def log_engine_initialized(self) -> None:
            pass

    return StepCounter
