"""Jobs from the SDK's own loop. It has no start-up hook, so the first job starts the engine."""

import asyncio
import contextlib
import functools
import sys
import threading
from collections.abc import AsyncGenerator, Callable
from typing import Any, NoReturn

from vllm_worker import runpod_queue
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.modes.lifetime import prepare_process
from vllm_worker.modes.stream_notices import notice_for
from vllm_worker.runpod_queue import Result, Slots
from vllm_worker.serving import user_code
from vllm_worker.serving.job_runner import Job, JobRunner
from vllm_worker.serving.program import Program
from vllm_worker.serving.worker import Worker
from vllm_worker.settings import load_settings
from vllm_worker.startup.starter import Starter
from vllm_worker.system import environment
from vllm_worker.system.processes import exit_now, keep_connections_from_forks
from vllm_worker.vllm_facts.facts import load_facts

# Time for the SDK to report the failed jobs of a lost engine.
_GRACE_SECONDS = 3
_watchers: list[asyncio.Task[None]] = []
_has_told_a_job = threading.Event()


def current_starter(program: Program | None = None) -> Starter:
    """That of `vllm_worker.start`, or else one made now, on the caller's loop."""
    if Starter.current is None and threading.current_thread() is threading.main_thread():
        prepare_process()
        keep_connections_from_forks()  # the SDK's polls are already open
        runpod_queue.replace_sdk_senders(notice_for)
        starter = Starter(program)
        _watchers.append(asyncio.create_task(_exit_when_lost(starter)))
        _watchers.append(asyncio.create_task(_exit_when_spent(starter)))
    if Starter.current is None or Starter.current.loop.is_closed():
        raise WorkerError(
            Code.HANDLER_ERROR,
            "The engine needs one event loop in the main thread, for the life of the process.",
            "Run the handler with vllm_worker.start.",
            Blame.DEPLOYMENT,
        )
    return Starter.current


async def _exit_when_lost(starter: Starter) -> None:
    await starter.is_ready.wait()
    await (await starter.ready()).lost.wait()
    await asyncio.sleep(_GRACE_SECONDS)
    exit_now(1)


async def _exit_when_spent(starter: Starter) -> None:
    await starter.must_exit.wait()
    await asyncio.sleep(_GRACE_SECONDS)
    exit_now(1)


async def _ready(starter: Starter) -> Worker:
    """A fault of the host fails one job. The platform hands the others out again after the exit."""
    if not starter.must_exit.is_set():
        try:
            return await starter.ready(patient=True)
        except WorkerError:
            if not starter.must_exit.is_set():
                raise
            if not _has_told_a_job.is_set():
                _has_told_a_job.set()
                raise
    never: asyncio.Future[Worker] = asyncio.Future()
    return await never


def run_stock_job(handler: Callable[[Any], Any], job: Job) -> AsyncGenerator[Any, None]:
    ready = functools.partial(_ready, current_starter())
    return JobRunner(handler, ready, is_stock=True).run_job(job)


def run_on_sdk_loop(program: Program) -> NoReturn:
    concurrency = _concurrency()
    # The SDK counts the jobs, and takes none in place of one that waits for a fetch: half may.
    slots = Slots(sys.maxsize, waiting_places=concurrency // 2)
    outputs_of = functools.partial(_outputs, program, slots)

    async def returning(job: Job) -> Any:
        outputs = [output async for output in outputs_of(job)]
        return outputs[-1] if outputs else None

    handler = outputs_of if user_code.is_generator(program.handler) else returning
    runpod_queue.start_sdk_loop(handler, concurrency, refresh_worker=program.refresh_worker)
    exit_now(0)


async def _outputs(program: Program, slots: Slots, job: Job) -> AsyncGenerator[Any, None]:
    try:
        ready = functools.partial(_ready, current_starter(program))
        handling = JobRunner(program.handler, ready, program.is_stock)
        async with slots.holding(), contextlib.aclosing(handling.run_job(job)) as outputs:
            async for output in outputs:
                yield output.as_returned() if isinstance(output, Result) else output
    except WorkerError as error:
        yield {"error": error.to_json()}


def _concurrency() -> int:
    try:
        return load_settings(environment.read(), load_facts()).max_concurrency
    except WorkerError:
        return 1  # each job will be answered with the fault
