"""What a handler calls, and the stock handler."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Coroutine, Mapping
from typing import Any, TypeVar

from vllm_worker.errors import WorkerError
from vllm_worker.jobs import parse_job
from vllm_worker.jobs.batch import read_batch
from vllm_worker.modes import sdk_loop
from vllm_worker.privacy.tracebacks import is_local_run
from vllm_worker.serving.batches import run_batch, run_input
from vllm_worker.serving.running_job import RunningJob, current_job

T = TypeVar("T")
_DONE = object()


async def generate(input: Mapping[str, Any]) -> dict[str, Any]:
    """The whole reply to any job input. Raises WorkerError."""
    [reply] = await _on_the_workers_loop(_whole(input))
    return reply if isinstance(reply, dict) else {"text": reply}


async def stream(input: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
    """The chunks of the reply to any job input. Raises WorkerError."""
    outputs = _ask(input, stream=True)
    try:
        while (output := await _on_the_workers_loop(_next(outputs))) is not _DONE:
            yield output
    finally:
        await _on_the_workers_loop(_close(outputs))


async def handler(job: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
    """The stock handler: yields the outputs of a job's input, streamed if that asks for it."""
    if current_job.get():
        async with contextlib.aclosing(_ask(job.get("input"), stream=None)) as outputs:
            async for output in outputs:
                yield output
        return
    try:  # under a plain `runpod.serverless.start`
        async with contextlib.aclosing(sdk_loop.run_stock_job(handler, job)) as outputs:
            async for output in outputs:
                yield output
    except WorkerError as error:
        yield {"error": error.to_json()}


async def _ask(job_input: object, stream: bool | None) -> AsyncGenerator[Any, None]:
    worker = await sdk_loop.current_starter().engine()
    with contextlib.ExitStack() as own:
        # A task that a finished job left behind, or `on_start`, asks on its own account.
        if (job := current_job.get()) is None or job.outcome == "completed":
            job = own.enter_context(RunningJob(None, logged=False))
            job.limit_to(worker.settings.request_timeout)
        if batch := read_batch(job_input, worker.context, stream=stream):
            work = run_batch(batch, worker, job)
        else:
            read = functools.partial(parse_job, job_input, worker.context, stream=stream)
            work = await run_input(read, worker, job)
        async with contextlib.aclosing(work) as outputs:
            async for output in outputs:
                yield output


async def _whole(job_input: object) -> list[Any]:
    return [output async for output in _ask(job_input, stream=False)]


async def _next(outputs: AsyncGenerator[Any, None]) -> Any:
    return await anext(outputs, _DONE)


async def _close(outputs: AsyncGenerator[Any, None]) -> None:
    if not outputs.ag_running:  # type: ignore[attr-defined]  # else it is being cancelled
        await outputs.aclose()


async def _on_the_workers_loop(work: Coroutine[Any, Any, T]) -> T:
    """A plain handler calls through `asyncio.run`, which makes a loop of its own."""
    try:
        loop = sdk_loop.current_starter().loop
    except WorkerError:
        work.close()
        raise
    try:
        if loop is asyncio.get_running_loop():
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
    except WorkerError as error:  # a handler may pass its text on
        raise (error if is_local_run() else error.for_callers()) from None
