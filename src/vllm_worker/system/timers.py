"""Time limits that count only the time for which the process runs.

FlashBoot pauses workers. A plain timer fires first thing after a pause, before the loop has read
what came meanwhile.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

_SLICE_SECONDS = 1.0
_LATE_SECONDS = 1.0
_TICK_SECONDS, _PAUSE_SECONDS = 0.25, 0.75


class Timer:
    def __init__(self, seconds: float, action: Callable[[], object]) -> None:
        self._left, self._action = seconds, action
        self._wait()

    def cancel(self) -> None:
        self._handle.cancel()

    def _wait(self) -> None:
        length = min(self._left, _SLICE_SECONDS)
        self._handle = asyncio.get_running_loop().call_later(
            length, self._wake, length, time.monotonic()
        )

    def _wake(self, length: float, began: float) -> None:
        passed = time.monotonic() - began
        if passed < length + _LATE_SECONDS:
            self._left -= max(length, passed)
        if self._left > 0:
            self._wait()
        else:
            self._action()


class PauseCounter:
    """Counts the times that the event loop stood still. A pause may move only one of the clocks."""

    def __init__(self) -> None:
        self._count = 0
        self._seen = (time.monotonic(), time.time())
        self._tick()

    def count(self) -> int:
        before, self._seen = self._seen, (time.monotonic(), time.time())
        if max(self._seen[0] - before[0], abs(self._seen[1] - before[1])) > _PAUSE_SECONDS:
            self._count += 1
        return self._count

    def close(self) -> None:
        self._handle.cancel()

    def _tick(self) -> None:
        self.count()
        self._handle = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)


@contextlib.asynccontextmanager
async def timeout(seconds: float | None, *, after: float = 0) -> AsyncIterator[Callable[[], None]]:
    """Like asyncio.timeout, but it starts only `after` seconds. Yields a function to cancel it."""
    async with asyncio.timeout(None) as limit:
        pending: list[Timer | asyncio.TimerHandle] = []

        def begin() -> None:
            if seconds is not None:
                pending.append(Timer(seconds, lambda: limit.reschedule(0)))

        def call_off() -> None:
            for timer in pending:
                timer.cancel()
            if limit.when() is not None and not limit.expired():
                limit.reschedule(None)

        if after:
            pending.append(asyncio.get_running_loop().call_later(after, begin))
        else:
            begin()
        try:
            yield call_off
        finally:
            call_off()
