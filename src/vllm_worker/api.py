"""The functions that a user's handler calls, and the stock handler."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine, Mapping
from typing import Any, TypeVar

from vllm_worker.errors import WorkerError
from vllm_worker.jobs import Output
from vllm_worker.modes import outside_jobs
from vllm_worker.privacy.tracebacks import is_local_run
from vllm_worker.serving.job_scope import JobScope, current_scope
from vllm_worker.serving.running_job import RunningJob

T = TypeVar("T")


async def generate(input: Mapping[str, object]) -> dict[str, Any]:
    """The whole reply to any job input. Raises WorkerError."""
    [reply] = [output async for output in _outputs(input, stream=False)]
    return reply if isinstance(reply, dict) else {"text": reply}


async def stream(input: Mapping[str, object]) -> AsyncGenerator[Any, None]:
    """The chunks of the reply to any job input. Raises WorkerError."""
    async with contextlib.aclosing(_outputs(input, stream=True)) as outputs:
        async for output in outputs:
            yield output


async def handler(job: Mapping[str, object]) -> AsyncGenerator[Any, None]:
    """The stock handler: yields the outputs of a job's input, streamed if that asks for it."""
    outputs: AsyncGenerator[object, None]
    if current_scope.get() is None and outside_jobs.sdk_takes_the_jobs():
        outputs = outside_jobs.run_sdk_job(job)
    else:
        outputs = _outputs(job.get("input"), stream=None)
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            yield output


def annotate(**fields: str | float | bool | None) -> None:
    """Adds fields to the running job's log line and span. Outside a job, it does nothing."""
    scope = current_scope.get()
    if scope:
        scope.job.usage.annotate(fields)


async def _outputs(job_input: object, stream: bool | None) -> AsyncGenerator[Output, None]:
    """Takes each output on the worker's event loop, whichever loop the caller is on."""
    scope = current_scope.get()
    loop = scope.worker.loop if scope else outside_jobs.find_starter().loop
    outputs = _answer(scope, job_input, stream)
    try:
        while (output := await _run_on(loop, _next(outputs))) is not None:
            yield output
    finally:
        await _run_on(loop, _close(outputs))


async def _answer(
    scope: JobScope | None, job_input: object, stream: bool | None
) -> AsyncGenerator[Output, None]:
    with contextlib.ExitStack() as stack:
        # `on_start`, a thread, or a task that a finished job left behind gets a job of its own.
        if scope is None or scope.job.outcome == "completed":
            worker = scope.worker if scope else await outside_jobs.find_starter().engine()
            scope = JobScope(worker, stack.enter_context(RunningJob(None, logged=False)))
            scope.job.time_out_after(worker.settings.request_timeout)
        async with contextlib.aclosing(scope.answer(job_input, stream=stream)) as outputs:
            async for output in outputs:
                yield output


async def _next(outputs: AsyncGenerator[Output, None]) -> Output | None:
    return await anext(outputs, None)


async def _close(outputs: AsyncGenerator[Output, None]) -> None:
    if not outputs.ag_running:  # type: ignore[attr-defined]  # else it is being cancelled
        await outputs.aclose()


async def _run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[object, None, T]) -> T:
    """A plain handler calls through `asyncio.run`, which makes a loop of its own."""
    try:
        if loop is asyncio.get_running_loop():
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
    except WorkerError as error:  # a handler may pass the error's text on to its caller
        raise (error if is_local_run() else error.for_callers()) from None
