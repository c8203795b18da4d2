"""Notices an engine that has died or stopped making progress."""

import asyncio
from typing import Protocol

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError

_TICK_SECONDS = 0.05
_RETRY = "Send the job again: this worker is exiting, and a fresh one will take it."


class Vitals(Protocol):
    @property
    def dead(self) -> bool: ...
    @property
    def steps(self) -> int: ...
    @property
    def pending(self) -> int: ...
    def last_words(self) -> str: ...


def death(engine: Vitals) -> WorkerError:
    message = f"The engine stopped: {engine.last_words()}"
    return WorkerError(Code.ENGINE_DIED, message, _RETRY, Blame.HOST)


async def wait_for_fault(engine: Vitals, hang_timeout: float) -> WorkerError:
    # Ticks are counted, not read off a clock, so a pause of the whole process adds only one.
    # Only progress resets the count: jobs that time out one by one must not hide a hang.
    stalled_ticks, steps = 0, engine.steps
    while not engine.dead:
        await asyncio.sleep(_TICK_SECONDS)
        if engine.steps != steps:
            stalled_ticks, steps = 0, engine.steps
        elif engine.pending:
            stalled_ticks += 1
        if stalled_ticks * _TICK_SECONDS >= hang_timeout:
            return WorkerError(
                Code.ENGINE_HUNG,
                f"The engine made no progress for {hang_timeout:g} s with requests pending.",
                f"{_RETRY} If one step really takes that long, raise ENGINE_HANG_TIMEOUT.",
                Blame.HOST,
            )
    return death(engine)
