"""After a start has failed for good, fails one waiting job with the cause, and then exits.

A worker cannot tell a bad host from a fault that every host will meet. If it took no job, callers
would wait for ever on such a fault. If it took all jobs, one bad host would empty the queue.
"""

import asyncio
import contextlib
import hashlib
import logging
import pickle
import sys
import time
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from vllm_worker import runpod_queue
from vllm_worker.errors import WorkerError
from vllm_worker.serving.job_runner import Job, JobRunner
from vllm_worker.system import environment
from vllm_worker.system.child_process import ModuleFailed, run_module
from vllm_worker.system.disk import write_atomically
from vllm_worker.system.logs import configure_logging
from vllm_worker.system.processes import die_with_parent

logger = logging.getLogger(__spec__.name)  # `__name__` is "__main__" in the new process

# A job that waits is handed out at once, and the worker is billed meanwhile.
_SECONDS_TO_ASK = 3.0
# A bad host restarts quickly, and must not fail many jobs while the good hosts are still loading.
SECONDS_BETWEEN_JOBS = 30.0
_SECONDS_TO_REPORT = 30.0
_NOTES = Path("last-failed-job", "v1")


async def tell_one_job(error: WorkerError, local_dir: Path | None) -> None:
    note = local_dir / _NOTES / _queue_id() if local_dir else None
    logger.error("giving this error to one job, if any waits, and then exiting")
    await asyncio.sleep(_pause_after(note))
    taken = asyncio.Event()

    async def no_worker() -> NoReturn:
        raise error

    runner = JobRunner(no_worker)

    def run_job(job: Job) -> AsyncGenerator[object, None]:
        taken.set()
        if note:
            with contextlib.suppress(OSError):
                write_atomically(note, "")
        return runner.run_job(job)

    await runpod_queue.take_jobs(
        run_job,
        concurrency=1,
        stop=taken,
        new_aggregate=runner.new_aggregate,
        idle_exit=_SECONDS_TO_ASK,
    )


def _queue_id() -> str:
    """Workers of several endpoints may share a disk."""
    server = urlsplit(environment.shared("RUNPOD_WEBHOOK_GET_JOB") or "").netloc
    queue = f"{server} {environment.shared('RUNPOD_ENDPOINT_ID')}"
    return hashlib.sha256(queue.encode()).hexdigest()[:16]


def _pause_after(note: Path | None) -> float:
    """The note's time stamp says when a worker on this disk last failed a job."""
    try:
        age = time.time() - note.stat().st_mtime if note else SECONDS_BETWEEN_JOBS
    except OSError:
        return 0
    return max(0, SECONDS_BETWEEN_JOBS - abs(age))


def tell_one_job_from_a_new_process(error: WorkerError, local_dir: Path | None) -> None:
    """For a signal handler: the code that it interrupted may hold the event loop and any lock."""
    timeout = SECONDS_BETWEEN_JOBS + _SECONDS_TO_ASK + _SECONDS_TO_REPORT
    with contextlib.suppress(OSError, ModuleFailed):
        run_module(__name__, pickle.dumps((error, local_dir)), timeout=timeout, shares_log=True)


if __name__ == "__main__":
    die_with_parent()
    configure_logging()
    asyncio.run(tell_one_job(*pickle.load(sys.stdin.buffer)))
