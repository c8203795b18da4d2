"""Counts what all the calls of one job use together: tokens, logprobs and constraints."""

import contextlib
import time
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable

from vllm_worker.limits import JobLimits, Room

# This is half of the grammar trials that may run at once for all jobs.
_TRIALS_AT_ONCE = 2


class Totals:
    def __init__(self, limits: JobLimits) -> None:
        self._limits = limits
        self._spent: weakref.WeakKeyDictionary[object, Counter[str]] = weakref.WeakKeyDictionary()

    def spend(self, job: object, *, tokens: int = 0, logprobs: int = 0) -> None:
        """A refused amount is not counted, so one huge item does not fail the rest of its batch."""
        spent, check = self._spent.setdefault(job, Counter()), self._limits.check
        check("max_job_tokens", spent["tokens"] + tokens, "prompt tokens (times n) or more")
        check("max_job_logprobs", spent["logprobs"] + logprobs, "logprobs or more")
        spent["tokens"] += tokens
        spent["logprobs"] += logprobs


class Constraints:
    """Limits how many schemas and grammars of one job are in the engine at once.

    Together they may have taken MAX_GRAMMAR_SECONDS to compile. The compile time is also a proxy
    for their memory, which only the engine's process could measure.
    """

    def __init__(self, check: Callable[[object], Awaitable[None]], limits: JobLimits) -> None:
        self._check = check
        self._most_ms = round(1000 * limits.max_grammar_seconds)
        self._rooms: weakref.WeakKeyDictionary[object, Room] = weakref.WeakKeyDictionary()

    @contextlib.asynccontextmanager
    async def holding(self, job: object, constraint: object) -> AsyncIterator[None]:
        if not constraint:
            yield
            return
        if job not in self._rooms:
            self._rooms[job] = Room(trials=_TRIALS_AT_ONCE, ms=self._most_ms)
        room, holder = self._rooms[job], object()
        await room.enter(holder, trials=1)
        try:
            started = time.monotonic()
            await self._check(constraint)
            room.change(holder, trials=0, ms=int(1000 * (time.monotonic() - started)))
            yield
        finally:
            room.leave(holder)
