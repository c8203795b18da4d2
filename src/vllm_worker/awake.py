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
        if (passed := time.monotonic() - began) < length + _LATE_SECONDS:
            self._left -= max(length, passed)
        if self._left > 0:
            self._wait()
        else:
            self._action()


@contextlib.asynccontextmanager
async def timeout(seconds: float | None, *, after: float = 0) -> AsyncIterator[Callable[[], None]]:
    """As asyncio.timeout. The count begins `after` plain seconds; what it yields calls it off."""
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
