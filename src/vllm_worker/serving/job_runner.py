"""Runs a job through a handler, the stock one or a user's, for every mode that takes jobs."""

import contextlib
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field

from vllm_worker.errors import WorkerError, internal_error
from vllm_worker.jobs import Aggregate
from vllm_worker.jobs.json_text import read_json
from vllm_worker.jobs.refusals import invalid
from vllm_worker.runpod_queue import Result, Unread, delivery
from vllm_worker.serving import user_code
from vllm_worker.serving.job_scope import JobScope, current_scope
from vllm_worker.serving.program import Handler, Program
from vllm_worker.serving.running_job import RunningJob
from vllm_worker.serving.status_routes import status_input
from vllm_worker.serving.tracing import trace_fields_in
from vllm_worker.serving.worker import Worker
from vllm_worker.system.logs import logged_job_id

logger = logging.getLogger(__name__)

Job = Mapping[str, object]
_DONE = object()


@dataclass(frozen=True)
class JobRunner:
    get_worker: Callable[[], Awaitable[Worker]]
    program: Program = field(default_factory=Program)
    logs_jobs: bool = True

    @property
    def handler(self) -> Handler | None:
        return self.program.handler

    def new_aggregate(self) -> delivery.Aggregate:
        return Aggregate(merge=self.handler is None)

    async def run_job(self, job: Job) -> AsyncGenerator[object, None]:
        """Yields a stream's outputs, or one Result. Raises WorkerError to fail the job."""
        outer_scope = current_scope.get()
        logged_job_id.set(job.get("id"))  # each job has a task of its own
        with RunningJob(job.get("id"), logged=self.logs_jobs) as running, _as_internal_errors():
            worker = await self._worker()
            running.time_out_after(worker.settings.request_timeout)
            job = _with_input_read(job, worker)
            running.continue_trace(trace_fields_in(*_places_for_a_trace(job["input"])))
            worker.has_own_handler = self.handler is not None
            scope = JobScope(worker, running)
            current_scope.set(scope)
            output = None
            try:
                async with contextlib.aclosing(self._outputs(job, scope)) as outputs:
                    with _as_internal_errors():
                        async for output in outputs:
                            yield output
            except WorkerError as error:
                # Readers of the engine's own stream expect its form of error event.
                is_relayed = output is not None and output is running.last_output
                if running.presenter and (self.handler is None or is_relayed):
                    running.outcome = error.code
                    event = running.presenter.error_output(error)
                    if event is not None:
                        yield event
                raise
            finally:
                current_scope.set(outer_scope)

    async def _worker(self) -> Worker:
        try:
            return await self.get_worker()
        except WorkerError as error:
            if error.for_callers() is not error:  # the caller is told less, so log all of it
                logger.error("%s", error)
            raise

    def _outputs(self, job: Job, scope: JobScope) -> AsyncGenerator[object, None]:
        if self.handler is None:
            return scope.answer(job["input"])
        status = status_input(job["input"]) if self.program.status_routes else None
        if not status:
            return _run_users_handler(self.handler, job, scope.job)
        # Clients expect the handler's own form of output: a list if it yields, or else one value.
        outputs = scope.answer(status)
        return outputs if user_code.is_generator(self.handler) else _as_result(outputs)


async def _as_result(outputs: AsyncGenerator[object, None]) -> AsyncGenerator[object, None]:
    [output] = [output async for output in outputs]
    yield Result(output)


def _places_for_a_trace(job_input: object) -> list[object]:
    if not isinstance(job_input, dict):
        return []
    return [job_input, job_input.get("openai_input"), job_input.get("body")]


def _with_input_read(job: Job, worker: Worker) -> Job:
    if "input" not in job:
        raise invalid('The job has no "input".', 'Send {"input": {...}}.')
    if isinstance(job["input"], Unread):
        return {**job, "input": read_json(job["input"].take(), worker.context)}
    return job


async def _run_users_handler(
    handler: Handler, job: Job, running: RunningJob
) -> AsyncGenerator[object, None]:
    with user_code.failing_the_job(job.get("id")):
        value = await running.guarded(user_code.call(handler, job))
        stream = user_code.as_stream(value)
        if stream is None:
            yield _result_of(user_code.as_json(value), running)
            return
        async with contextlib.aclosing(stream):
            while (output := await running.guarded(anext(stream, _DONE))) is not _DONE:
                is_relayed = output is running.last_output
                output = user_code.as_json(output)
                if is_relayed:
                    running.last_output = output
                if isinstance(output, dict) and output.get("error"):
                    yield _result_of({"error": output["error"]}, running)
                    return
                yield output


@contextlib.contextmanager
def _as_internal_errors() -> Iterator[None]:
    """Turns a bug of ours into a WorkerError. The SDK's loop would send callers its traceback."""
    try:
        yield
    except WorkerError:
        raise
    except Exception as error:
        raise internal_error(error) from None


def _result_of(value: object, running: RunningJob) -> Result:
    """As under RunPod's SDK, the keys `error` and `refresh_worker` of a dict are not output."""
    if not isinstance(value, dict):
        return Result(value)
    output = dict(value)
    error, refresh = output.pop("error", None), output.pop("refresh_worker", None)
    if error:
        running.outcome = "failed"
        error = error if isinstance(error, str) else json.dumps(error)
    return Result(output, error or None, refresh_worker=bool(refresh))
