"""Counts the running jobs, one slot each. A job that waits for a download lends its slot out.

It then takes places in a waiting room, whose size is bounded too.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

# A job takes one place for each megabyte of its input, so this bounds memory too.
WAITING_PLACES = 256
_PLACE_BYTES = 10**6


@dataclass(eq=False)
class _Ticket:
    slots: "Slots"
    places: int
    waits: int = 0  # the requests of a batch or a handler can wait side by side


_current: ContextVar[_Ticket | None] = ContextVar("slot_ticket", default=None)


class Slots:
    def __init__(self, count: int, waiting_places: int) -> None:
        self._count, self._waiting_places = count, waiting_places
        self._held: set[_Ticket] = set()
        self._running: set[_Ticket] = set()
        self._aside: set[_Ticket] = set()
        self._changed = asyncio.Event()

    @property
    def free(self) -> int:
        """How many more jobs to take. Those that are back from waiting come first."""
        return self._count - len(self._held) + len(self._aside)

    async def wait_until_free(self) -> None:
        while self.free < 1:
            await self._changed.wait()

    @contextlib.asynccontextmanager
    async def holding(self, input_bytes: int = 0) -> AsyncIterator[None]:
        """Runs a job in a slot. Each job needs a task of its own."""
        ticket = _Ticket(self, max(1, math.ceil(input_bytes / _PLACE_BYTES)))
        _current.set(ticket)
        self._held.add(ticket)
        try:
            await self._await_turn(ticket)
            yield
        finally:
            for tickets in (self._held, self._running, self._aside):
                tickets.discard(ticket)
            self._announce()

    @contextlib.asynccontextmanager
    async def _stepping_aside(self, ticket: _Ticket) -> AsyncIterator[bool]:
        taken = sum(other.places for other in self._aside - {ticket})
        if taken and taken + ticket.places > self._waiting_places:
            yield False
            return
        try:
            with self._in_waiting_room(ticket):
                yield True
        except Exception:
            await self._await_turn(ticket)  # a handler may catch the error and go on
            raise
        await self._await_turn(ticket)

    @contextlib.contextmanager
    def _in_waiting_room(self, ticket: _Ticket) -> Iterator[None]:
        ticket.waits += 1
        self._running.discard(ticket)
        self._aside.add(ticket)
        self._announce()
        try:
            yield
        finally:
            ticket.waits -= 1
            if not ticket.waits:
                self._aside.discard(ticket)

    async def _await_turn(self, ticket: _Ticket) -> None:
        while ticket in self._held and not (ticket in self._running or ticket in self._aside):
            if len(self._running) < self._count:
                self._running.add(ticket)
            else:
                await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()


def step_aside() -> contextlib.AbstractAsyncContextManager[bool]:
    """Lends the current job's slot to others. Gives False, and keeps it, if the room is full."""
    ticket = _current.get()
    if ticket is None or ticket not in ticket.slots._held:
        return contextlib.nullcontext(True)
    return ticket.slots._stepping_aside(ticket)
