"""The way to the engine for code that runs outside a job of ours, and so has no `JobScope`.

That is `on_start`, a thread that the user started, and any handler under a plain
`runpod.serverless.start`. The SDK's loop has no start-up hook, so there the first call starts the
engine. A job that our own loop took never comes here.
"""

import asyncio
import contextlib
import functools
import logging
import threading
from collections.abc import AsyncGenerator

from vllm_worker import runpod_queue
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.modes.lifetime import prepare_process
from vllm_worker.modes.stream_notices import notice_for
from vllm_worker.runpod_queue import Result
from vllm_worker.serving.job_runner import Job, JobRunner
from vllm_worker.serving.program import Program
from vllm_worker.serving.worker import Worker
from vllm_worker.startup.starter import Starter
from vllm_worker.system.processes import exit_now, keep_connections_from_forks

logger = logging.getLogger(__name__)

# Time for the SDK to report the failed jobs of a lost engine.
_GRACE_SECONDS = 3
_STOCK = Program()

_starter: Starter | None = None
_watchers: list[asyncio.Task[None]] = []  # only where the SDK's loop takes the jobs
_has_told_a_job = threading.Event()


def share(starter: Starter) -> None:
    """Makes this starter's engine the one that calls from outside a job get."""
    global _starter
    _starter = starter


def sdk_takes_the_jobs() -> bool:
    return _starter is None or bool(_watchers)


def find_starter(program: Program = _STOCK) -> Starter:
    """The starter that was shared, or else a new one on the caller's event loop."""
    if _starter is None and threading.current_thread() is threading.main_thread():
        share(_new_starter_on_the_sdks_loop(program))
    if _starter is None or _starter.loop.is_closed():
        raise WorkerError(
            Code.HANDLER_ERROR,
            "The engine needs one event loop in the main thread, for the life of the process.",
            "Run the handler with vllm_worker.start.",
            Blame.DEPLOYMENT,
        )
    return _starter


async def run_sdk_job(job: Job, program: Program = _STOCK) -> AsyncGenerator[object, None]:
    """Runs a job that the SDK's loop took. Its result or error is yielded in the SDK's form."""
    try:
        runner = JobRunner(functools.partial(_ready, find_starter(program)), program)
        async with contextlib.aclosing(runner.run_job(job)) as outputs:
            async for output in outputs:
                yield output.as_returned() if isinstance(output, Result) else output
    except WorkerError as error:
        yield {"error": error.to_json()}


def _new_starter_on_the_sdks_loop(program: Program) -> Starter:
    prepare_process()
    try:
        runpod_queue.replace_sdk_senders(notice_for)
    except WorkerError as error:
        logger.error("%s", error)
        raise
    keep_connections_from_forks()  # the SDK's polls are already open
    starter = Starter(program)
    _watchers.append(asyncio.create_task(_exit_when_the_engine_is_lost(starter)))
    _watchers.append(asyncio.create_task(_exit_when_the_host_cannot_start(starter)))
    return starter


async def _exit_when_the_engine_is_lost(starter: Starter) -> None:
    await starter.is_ready.wait()
    worker = await starter.ready()
    await worker.lost.wait()
    await asyncio.sleep(_GRACE_SECONDS)
    exit_now(1)


async def _exit_when_the_host_cannot_start(starter: Starter) -> None:
    await starter.must_exit.wait()
    await asyncio.sleep(_GRACE_SECONDS)
    exit_now(1)


async def _ready(starter: Starter) -> Worker:
    """A fault of the host fails one job. The platform hands the others out again after the exit."""
    if not starter.must_exit.is_set():
        try:
            return await starter.ready(retries_host_faults=True)
        except WorkerError:
            if not starter.must_exit.is_set():
                raise
            if not _has_told_a_job.is_set():
                _has_told_a_job.set()
                raise
    never: asyncio.Future[Worker] = asyncio.Future()
    return await never
