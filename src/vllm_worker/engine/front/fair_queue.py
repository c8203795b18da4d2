"""Shares the engine between jobs: one with many sequences goes behind those with few.

It is fair queuing. A sequence's priority is its place in its own job, counted from how far the
queue has moved, so the jobs' sequences take turns.
"""

import asyncio
import contextlib
import re
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from vllm_worker.engine.patches.spare_places import SHARES_ENGINE
from vllm_worker.system import environment

_AHEAD_OF_BULK = 2  # sequences of each job
_BETWEEN_TURNS = 16
_CHOICE = re.compile(r"(\d{1,6})_")  # how vLLM names each of a request's `n` sequences


@dataclass
class _Share:
    sequences: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class FairQueue:
    def __init__(self, llm: Any) -> None:
        self.is_on = bool(environment.shared(SHARES_ENGINE))
        self._shares: weakref.WeakKeyDictionary[object, _Share] = weakref.WeakKeyDictionary()
        self._moved = 0
        add = llm.engine_core.add_request_async

        async def add_in_its_place(request: Any) -> None:
            choice = _CHOICE.match(request.request_id)
            place = request.priority + (int(choice[1]) if choice else 0)
            request.priority = 0 if place < _AHEAD_OF_BULK else self._moved + place
            await add(request)

        if self.is_on:
            llm.engine_core.add_request_async = add_in_its_place

    @contextlib.asynccontextmanager
    async def place_for(self, job: object, sequences: int) -> AsyncIterator[int]:
        """How many of the job's sequences are before these."""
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
