"""Hands the process to the RunPod SDK's own job loop: for its --rp_* flags, or to refuse jobs."""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import AsyncGenerator
from typing import NoReturn

from vllm_worker import runpod_queue
from vllm_worker.errors import WorkerError
from vllm_worker.modes.outside_jobs import run_sdk_job
from vllm_worker.modes.queue import SECONDS_BETWEEN_REFUSALS
from vllm_worker.runpod_queue import Slots
from vllm_worker.serving import user_code
from vllm_worker.serving.job_runner import Job
from vllm_worker.serving.program import Program
from vllm_worker.settings import load_settings
from vllm_worker.system import environment
from vllm_worker.system.processes import exit_now
from vllm_worker.vllm_facts.facts import load_facts

logger = logging.getLogger(__name__)


def run_on_sdk_loop(program: Program) -> NoReturn:
    concurrency = _concurrency()
    # The SDK counts the jobs itself, and takes none in place of one that waits for an adapter.
    # So at most half of them may wait.
    slots = Slots(sys.maxsize, waiting_places=concurrency // 2)

    async def yielding(job: Job) -> AsyncGenerator[object, None]:
        async with slots.holding(), contextlib.aclosing(run_sdk_job(job, program)) as outputs:
            async for output in outputs:
                yield output

    async def returning(job: Job) -> object:
        outputs = [output async for output in yielding(job)]
        return outputs[-1] if outputs else None

    streams = program.handler is None or user_code.is_generator(program.handler)
    handler = yielding if streams else returning
    runpod_queue.start_sdk_loop(handler, concurrency, refresh_worker=program.refresh_worker)
    exit_now(0)


def refuse_jobs_on_sdk_loop(error: WorkerError) -> NoReturn:
    """Fails every job with `error`, through the public API that all versions of the SDK share.

    An exit would only have RunPod start the worker again, while the jobs wait for ever.
    """
    logger.error("%s", error)
    next_refusal_at = 0.0

    async def refuse(_job: Job) -> object:
        nonlocal next_refusal_at
        await asyncio.sleep(max(0, next_refusal_at - time.monotonic()))
        next_refusal_at = time.monotonic() + SECONDS_BETWEEN_REFUSALS
        return {"error": error.to_json()}

    runpod_queue.start_sdk_loop(refuse, concurrency=1)
    exit_now(0)


def _concurrency() -> int:
    try:
        return load_settings(environment.read(), load_facts()).max_concurrency
    except WorkerError:
        return 1  # each job will be answered with the fault
