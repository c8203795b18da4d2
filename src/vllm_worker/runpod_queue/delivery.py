"""Runs one job to its end: its outputs go to the stream, and their sum or an error follows."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from vllm_worker.errors import WorkerError
from vllm_worker.runpod_queue.progress import posting_progress
from vllm_worker.runpod_queue.sender import Sender


class Aggregate(Protocol):
    def add(self, output: Any, /) -> None: ...
    def outputs(self) -> Sequence[object]: ...


Outputs = AsyncGenerator[object, None]


@dataclass(frozen=True)
class Result:
    """What a handler returned. A job that yields one has no stream to sum up."""

    output: object
    error: str | None = None
    refresh_worker: bool = False

    def as_returned(self) -> object:
        """What a handler under the SDK's own loop returns to the same effect."""
        extras = {"error": self.error, "refresh_worker": self.refresh_worker}
        extras = {key: value for key, value in extras.items() if value}
        return self.output | extras if isinstance(self.output, dict) else self.output


class Delivery:
    def __init__(self, sender: Sender, refresh_worker: bool) -> None:
        self._sender = sender
        self._refresh_worker = refresh_worker

    async def run(self, start: Callable[[], Outputs], aggregate: Aggregate) -> None:
        """End the job with its result or an error. Cancelling closes the outputs and sends none."""
        try:
            async with (
                posting_progress(self._sender.progress),
                contextlib.aclosing(start()) as outputs,
            ):
                result = await self._stream(outputs, aggregate)
            body: dict[str, object] = {"output": result.output if result else aggregate.outputs()}
            if result and result.error:
                body["error"] = result.error
            if result and result.refresh_worker:
                self._refresh_worker = True
            if self._refresh_worker:
                body["stopPod"] = True
            await self._sender.finish(body, is_stream=result is None)
        except Exception as error:
            await self._sender.fail(error, refresh_worker=self._refresh_worker)

    async def _stream(self, outputs: Outputs, aggregate: Aggregate) -> Result | None:
        # The next output is asked for only after this one is accepted. That keeps their order,
        # holds one chunk per job through an outage, and lets the source merge what piles up.
        result = None
        async for output in outputs:
            if isinstance(output, Result):
                result = output
                continue
            try:
                aggregate.add(output)
                await self._sender.stream(output)
            except WorkerError as error:
                await self._interrupt(outputs, error)
                raise
        return result

    async def _interrupt(self, outputs: Outputs, error: WorkerError) -> None:
        """Let the source record the error, and pass on the event it has for stream readers."""
        with contextlib.suppress(WorkerError, StopAsyncIteration):
            await self._sender.end_stream(await outputs.athrow(error))
            await anext(outputs)
