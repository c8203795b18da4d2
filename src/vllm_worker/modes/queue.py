"""Queue mode: starts the engine, and then takes jobs from RunPod's queue."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Iterator

from vllm_worker import runpod_queue
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.modes import outside_jobs
from vllm_worker.modes.last_job import tell_one_job, tell_one_job_from_a_new_process
from vllm_worker.modes.lifetime import exit_on_stop_signal, finish_on_stop_signal
from vllm_worker.modes.stream_notices import notice_for
from vllm_worker.serving.job_runner import JobRunner
from vllm_worker.serving.program import Program
from vllm_worker.startup.starter import Starter
from vllm_worker.system.processes import keep_connections_from_forks

logger = logging.getLogger(__name__)

# Slow enough that healthy workers get nearly all of a shared queue.
SECONDS_BETWEEN_REFUSALS = 3.0


async def work_queue(program: Program) -> int:
    """Returns the process's exit status."""
    exit_on_stop_signal(0)
    starter = Starter(program, takes_queue_jobs=True)
    outside_jobs.share(starter)
    runner = JobRunner(starter.ready, program)
    stop = asyncio.Event()
    take_jobs = functools.partial(
        runpod_queue.take_jobs,
        runner.run_job,
        stop=stop,
        new_aggregate=runner.new_aggregate,
        new_notice=notice_for,
        refresh_worker=program.refresh_worker,
    )

    error = await _first_start(starter)
    if error:
        logger.error("%s", error)
        # An endpoint may have several types of GPU, and the next worker a larger one.
        if starter.must_exit.is_set() or error.code == Code.MODEL_TOO_LARGE:
            if starter.is_head:
                await tell_one_job(error, starter.local_dir)
            return 1
        idle = starter.seconds_to_await_repair
        logger.error("answering jobs with this error; exiting after %g s without one", idle)
        # After a repair the engine is forked beside an open poll, which would swallow a cancel.
        keep_connections_from_forks()
        finish_on_stop_signal(stop)
        # The start is tried again for each job, so a repair made during the long poll counts.
        with _any_of(starter.is_ready, starter.must_exit) as settled:
            await take_jobs(
                concurrency=1, until=settled, pace=SECONDS_BETWEEN_REFUSALS, idle_exit=idle
            )
        if not starter.is_ready.is_set():
            return int(starter.must_exit.is_set())
    worker = await starter.ready()
    if not stop.is_set():
        finish_on_stop_signal(stop)
        await take_jobs(concurrency=worker.settings.max_concurrency, abandon=worker.lost)
    return int(worker.fault is not None)


async def _first_start(starter: Starter) -> WorkerError | None:
    def on_timeout(error: WorkerError) -> None:
        if starter.is_head:
            tell_one_job_from_a_new_process(error, starter.local_dir)

    starter.on_timeout = on_timeout
    try:
        await starter.ready(retries_host_faults=True)
    except WorkerError as error:
        return error
    except Exception as error:
        logger.exception("the start failed unexpectedly")
        starter.must_exit.set()
        message = f"The worker's start failed with {type(error).__name__}."
        return WorkerError(Code.INTERNAL_ERROR, message, "Its log has the details.", Blame.HOST)
    finally:
        starter.on_timeout = None  # a later start has a job in hand, which is handed out again
    return None


@contextlib.contextmanager
def _any_of(*events: asyncio.Event) -> Iterator[asyncio.Event]:
    either = asyncio.Event()
    tasks = [asyncio.create_task(event.wait()) for event in events]
    for task in tasks:
        task.add_done_callback(lambda _: either.set())
    try:
        yield either
    finally:
        for task in tasks:
            task.cancel()
