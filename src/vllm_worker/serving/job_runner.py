"""Runs a job through a handler, the stock one or a user's, for every mode that takes jobs."""

import contextlib
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_worker.errors import WorkerError, internal_error
from vllm_worker.jobs import Aggregate
from vllm_worker.jobs.json_text import read_json
from vllm_worker.jobs.refusals import invalid
from vllm_worker.runpod_queue import Result, Unread
from vllm_worker.serving import user_code
from vllm_worker.serving.running_job import RunningJob, current_job
from vllm_worker.serving.worker import Worker
from vllm_worker.system.logs import logged_job_id

logger = logging.getLogger(__name__)

Job = Mapping[str, Any]
_DONE = object()


@dataclass(frozen=True)
class JobRunner:
    handler: Callable[[Any], Any]
    get_worker: Callable[[], Awaitable[Worker]]
    is_stock: bool
    logs_jobs: bool = True

    def new_aggregate(self) -> Aggregate:
        return Aggregate(merge=self.is_stock)

    async def run_job(self, job: Job) -> AsyncGenerator[Any, None]:
        """Yields a stream's outputs, or one Result. Raises WorkerError to fail the job."""
        outer = current_job.get()
        logged_job_id.set(job.get("id"))  # each job has a task of its own
        with RunningJob(job.get("id"), logged=self.logs_jobs) as running, _coding_our_bugs():
            worker = await self._worker()
            running.limit_to(worker.settings.request_timeout)
            if "input" not in job:
                raise invalid('The job has no "input".', 'Send {"input": {...}}.')
            if isinstance(job["input"], Unread):
                job = {**job, "input": read_json(job["input"].take(), worker.context)}
            current_job.set(running)
            output = None
            try:
                async with contextlib.aclosing(self._outputs(job, running)) as outputs:
                    with _coding_our_bugs():
                        async for output in outputs:
                            yield output
            except WorkerError as error:
                # Readers of the engine's own stream expect its form of error event.
                relayed = self.is_stock or (output is not None and output is running.last_output)
                if relayed and running.presenter:
                    running.outcome = error.code
                    if (event := running.presenter.error_output(error)) is not None:
                        yield event
                raise
            finally:
                current_job.set(outer)

    async def _worker(self) -> Worker:
        try:
            return await self.get_worker()
        except WorkerError as error:
            if error.for_callers() is not error:
                logger.error("%s", error)
            raise

    async def _outputs(self, job: Job, running: RunningJob) -> AsyncGenerator[Any, None]:
        if self.is_stock:
            async with contextlib.aclosing(self.handler(job)) as outputs:
                async for output in outputs:
                    yield output
            return
        with user_code.failing_the_job(job.get("id")):
            value = await running.guarded(user_code.call(self.handler, job))
            if (stream := user_code.as_stream(value)) is None:
                yield _result_of(user_code.as_json(value), running)
                return
            async with contextlib.aclosing(stream):
                while (output := await running.guarded(anext(stream, _DONE))) is not _DONE:
                    relays = output is running.last_output
                    output = user_code.as_json(output)
                    if relays:
                        running.last_output = output
                    if isinstance(output, dict) and output.get("error"):
                        yield _result_of({"error": output["error"]}, running)
                        return
                    yield output


@contextlib.contextmanager
def _coding_our_bugs() -> Iterator[None]:
    """The SDK's own loop would send the caller any other exception's text and traceback."""
    try:
        yield
    except WorkerError:
        raise
    except Exception as error:
        raise internal_error(error) from None


def _result_of(value: Any, running: RunningJob) -> Result:
    """In the SDK's convention, two keys of a dict speak to the platform."""
    if not isinstance(value, dict):
        return Result(value)
    output = dict(value)
    error, refresh = output.pop("error", None), output.pop("refresh_worker", None)
    if error:
        running.outcome = "failed"
        error = error if isinstance(error, str) else json.dumps(error)
    return Result(output, error or None, refresh_worker=bool(refresh))
