"""Shows a running job's progress in /status, as the SDK's `progress_update` would."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar

_PERIOD_SECONDS = 1.0
_POST_SECONDS = 5.0

_current: ContextVar["_Progress | None"] = ContextVar("progress", default=None)


class _Progress:
    def __init__(self, post: Callable[[bytes], Awaitable[None]]) -> None:
        self._post, self._ended = post, asyncio.Event()
        self._latest: object = None
        self._task: asyncio.Task[None] | None = None

    def report(self, value: object) -> None:
        self._latest = value
        self._task = self._task or asyncio.create_task(self._keep_posting())

    async def end(self) -> None:
        """Waits for a post under way, which could otherwise arrive after the job's result."""
        self._ended.set()
        if self._task:
            await self._task

    async def _keep_posting(self) -> None:
        sent = None
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _PERIOD_SECONDS)
                return
            if sent != self._latest:
                sent = self._latest
                body = json.dumps({"status": "IN_PROGRESS", "output": sent}).encode()
                with contextlib.suppress(Exception):  # the next report makes up for a lost one
                    await asyncio.wait_for(self._post(body), _POST_SECONDS)


@contextlib.asynccontextmanager
async def posting_progress(post: Callable[[bytes], Awaitable[None]]) -> AsyncIterator[None]:
    progress = _Progress(post)
    _current.set(progress)  # each job has a task of its own
    try:
        yield
    finally:
        await progress.end()


def report_progress(value: object) -> None:
    """It does nothing for a job that our own loop did not take."""
    progress = _current.get()
    if progress:
        progress.report(value)
