"""A running job together with its worker: all that is needed to answer an input."""

import contextlib
import functools
from collections.abc import AsyncGenerator
from contextvars import ContextVar
from dataclasses import dataclass

from vllm_worker.jobs import Output, parse_job
from vllm_worker.jobs.batch import read_batch
from vllm_worker.serving.batches import run_batch, run_input
from vllm_worker.serving.running_job import RunningJob
from vllm_worker.serving.worker import Worker


@dataclass(frozen=True)
class JobScope:
    worker: Worker
    job: RunningJob

    async def answer(
        self, job_input: object, *, stream: bool | None = None
    ) -> AsyncGenerator[Output, None]:
        """The outputs for one input. With `stream=None`, the input says whether to stream."""
        context = self.worker.context
        batch = read_batch(job_input, context, stream=stream)
        if batch:
            # A handler that calls `generate` or `stream` reports its progress itself.
            outputs = run_batch(batch, self.worker, self.job, shows_progress=stream is None)
        else:
            read = functools.partial(parse_job, job_input, context, stream=stream)
            outputs = await run_input(read, self.worker, self.job)
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                yield output


# A user's handler calls `generate` with no job in hand. Its tasks inherit this variable.
current_scope: ContextVar[JobScope | None] = ContextVar("current_scope", default=None)
