"""Runs the user's `on_start` function while the engine loads the model."""

import asyncio
import contextvars
from collections.abc import Callable

from vllm_worker.errors import WorkerError
from vllm_worker.serving import user_code
from vllm_worker.system import fork_safety


class OnStart:
    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._task: asyncio.Task[WorkerError | None] | None = None
        self._engine_is_up = False

    def begin(self) -> "asyncio.Task[WorkerError | None]":
        """Call it only once the engine is forked, which the user's threads would make unsafe."""
        if self._task is None:
            fork_safety.note_hazard("on_start has begun")
            self._task = asyncio.create_task(self._run(), context=contextvars.Context())
        return self._task

    async def finish(self) -> None:
        """Call it once the engine is up. After a failure, the next call runs the function again."""
        self._engine_is_up = True
        fault = await self.begin()
        if fault:
            self._task = None
            raise fault

    async def _run(self) -> WorkerError | None:
        try:
            await user_code.call(self._function)
        except (Exception, SystemExit) as error:
            if isinstance(error, WorkerError) and not self._engine_is_up:
                self._task = None  # it needed the engine, and runs again beside the next one
                return None
            return user_code.failed_at_start("on_start", error)
        return None
