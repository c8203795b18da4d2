"""Runs a job that is several requests: a batch, or a list of chats."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from dataclasses import replace
from typing import TypeVar

import msgspec

from vllm_worker.errors import WorkerError
from vllm_worker.jobs import Output, Presenter, Request, parse_job, size_limits
from vllm_worker.jobs.batch import Batch, batch_output
from vllm_worker.jobs.chat_list import ChatList
from vllm_worker.jobs.request import Json
from vllm_worker.runpod_queue import report_progress
from vllm_worker.serving.running_job import CALLS_AT_ONCE, RunningJob
from vllm_worker.serving.worker import Worker

T = TypeVar("T")


async def run_input(
    read: Callable[[], Request], worker: Worker, job: RunningJob, *, is_part: bool = False
) -> AsyncGenerator[Output, None]:
    """Waits until the job has room for an input that is no batch. Returns its outputs' iterator."""
    request = await job.admit(read, worker.context.limits)
    if request.chats:
        return _run_chats(request, worker, job, is_part=is_part)
    return worker.exchange(job, Presenter(request, worker.context), is_part=is_part)


async def run_batch(
    batch: Batch, worker: Worker, job: RunningJob, *, shows_progress: bool
) -> AsyncGenerator[Output, None]:
    """Each item succeeds or fails alone. A timeout or a lost engine keeps those that finished."""
    sequences = size = finished = failed = 0

    def count(result: Json) -> Json:
        nonlocal finished, failed
        finished, failed = finished + 1, failed + ("error" in result)
        if shows_progress:
            report_progress({"done": finished, "failed": failed, "total": len(batch.items)})
        return result

    def read(index: int) -> Request:
        nonlocal sequences
        request = parse_job(batch.input_of(index), worker.context, stream=False)
        own = request.prompts * request.choices_per_prompt
        worker.context.limits.check("max_job_sequences", sequences + own, "sequences")
        sequences += own
        return replace(request, warnings=batch.warnings + request.warnings)

    async def run_item(index: int) -> Json:
        nonlocal size
        try:
            work = await run_input(lambda: read(index), worker, job, is_part=True)
            async with contextlib.aclosing(work) as outputs:
                [output] = [output async for output in outputs]
        except WorkerError as error:
            if job.ending or worker.fault:
                if finished == failed:  # there is nothing to keep
                    raise
                job.outcome = error.code
            return count(batch.result_of(index, error=error.to_dict()))
        result = count(batch.result_of(index, output=output))
        if not batch.stream:
            size += len(msgspec.json.encode(result))
            _check_size(size)
        return result

    job.route = job.route or "batch"
    results = []
    async with contextlib.aclosing(_in_order(run_item, len(batch.items))) as done:
        async for result in done:
            if batch.stream:
                output = batch_output([result])
                job.saw(output, None)
                yield output
            else:
                results.append(result)
    if results:
        yield batch_output(results)


async def _run_chats(
    request: Request, worker: Worker, job: RunningJob, *, is_part: bool
) -> AsyncGenerator[Output, None]:
    """Runs a list of chats. Unlike a batch, it has one joint reply, and one bad chat fails all."""
    joined = ChatList(request, worker.context)
    news = asyncio.Event()

    async def run_chat(prompt: int) -> None:
        try:
            work = await run_input(lambda: joined.request_of(prompt), worker, job, is_part=True)
            async with contextlib.aclosing(work) as outputs:
                async for output in outputs:
                    joined.add(prompt, output)
                    news.set()
        except WorkerError as error:
            if job.ending or worker.fault:
                raise
            raise error.about(f"Prompt {prompt}") from None

    async def run_all() -> None:
        async with contextlib.aclosing(_in_order(run_chat, request.prompts)) as done:
            async for _ in done:
                pass
        joined.finish()

    job.warn(request.warnings)
    if not is_part:
        job.presenter = joined
    # A task, so that generation never waits for delivery.
    running = asyncio.create_task(run_all())
    running.add_done_callback(lambda _: news.set())
    try:
        finished, next_chunk_at = False, 0.0
        while not finished:
            await asyncio.wait([running], timeout=max(0, next_chunk_at - time.monotonic()))
            await news.wait()
            news.clear()
            finished = running.done()
            while outputs := joined.take():
                next_chunk_at = worker.next_chunk_at()
                for output in outputs:
                    if not is_part:
                        job.saw(output, joined)
                    yield output
                if not finished:
                    break
        running.result()
    finally:
        _abandon(running)


async def _in_order(
    work: Callable[[int], Coroutine[object, None, T]], count: int
) -> AsyncGenerator[T, None]:
    """Runs the pieces side by side. One that raises, or closing this, cancels the others."""
    waiting = iter(range(count))
    tasks: deque[asyncio.Task[T]] = deque()
    try:
        while True:
            for number in itertools.islice(waiting, CALLS_AT_ONCE - len(tasks)):
                tasks.append(asyncio.create_task(work(number)))
            if not tasks:
                return
            yield await tasks.popleft()
    finally:
        for task in tasks:
            _abandon(task)


def _abandon(task: asyncio.Task[T]) -> None:
    task.cancel()
    task.add_done_callback(lambda done: done.cancelled() or done.exception())


def _check_size(size: int) -> None:
    if size > size_limits.MAX_RESULT_BYTES:
        raise size_limits.result_too_large()
