"""Shares the engine between jobs, so that a job of many sequences does not hold up small ones.

This is fair queuing. A sequence's priority is its position within its own job, plus how far the
queue has advanced. Lower numbers run first, so the sequences of different jobs take turns.
"""

import asyncio
import contextlib
import re
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from vllm_worker.engine.front.protocols import CoreRequest, Llm
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.patches.spare_places import SHARES_ENGINE
from vllm_worker.system import environment

_AHEAD_OF_BULK = 2  # this many sequences of each job get the highest priority
_BETWEEN_TURNS = 16  # after this many sequences, a job lets the event loop serve others
_CHOICE = re.compile(r"(\d{1,6})_")  # how vLLM names each of a request's `n` sequences

_Add = Callable[[CoreRequest], Awaitable[None]]


@dataclass
class _Share:
    sequences: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class FairQueue:
    def __init__(self, llm: Llm) -> None:
        self.is_on = bool(environment.shared(SHARES_ENGINE))
        self._shares: weakref.WeakKeyDictionary[object, _Share] = weakref.WeakKeyDictionary()
        self._moved = 0
        if self.is_on:
            replace(
                "fair_queue",
                {"AsyncLLM.engine_core.add_request_async": self._prioritising},
                on={"AsyncLLM": llm},
            )

    def _prioritising(self, add: _Add) -> _Add:
        async def add_in_its_place(request: CoreRequest) -> None:
            choice = _CHOICE.match(request.request_id)
            place = request.priority + (int(choice[1]) if choice else 0)
            request.priority = 0 if place < _AHEAD_OF_BULK else self._moved + place
            await add(request)

        return add_in_its_place

    @contextlib.asynccontextmanager
    async def place_for(self, job: object, sequences: int) -> AsyncIterator[int]:
        """Yields the number of the job's unfinished sequences that came before these."""
        share = self._shares.setdefault(job, _Share())
        place, share.sequences = share.sequences, share.sequences + sequences
        priority = self._moved + place
        try:
            # vLLM would prepare all of a job's prompts in one turn of the loop.
            if place >= _BETWEEN_TURNS:
                async with share.turn:
                    if place % _BETWEEN_TURNS < sequences:
                        await asyncio.sleep(0)
            yield place
            self._moved = max(self._moved, priority)
        finally:
            share.sequences -= sequences
