"""Runs the items of a batch side by side, and gives their results in order."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import replace

import msgspec

from vllm_worker.errors import WorkerError
from vllm_worker.fan_out import in_order
from vllm_worker.jobs import Output, Presenter, limits, parse_job
from vllm_worker.jobs.batch import Batch, batch_output
from vllm_worker.jobs.request import Json
from vllm_worker.running_job import RunningJob
from vllm_worker.worker import Worker


async def run_batch(batch: Batch, worker: Worker, job: RunningJob) -> AsyncGenerator[Output, None]:
    sequences = 0

    async def run_item(index: int) -> Json:
        nonlocal sequences
        try:
            request = parse_job(batch.input_of(index), worker.context, stream=False)
            request = replace(request, warnings=batch.warnings + request.warnings)
            own = request.prompts * request.choices_per_prompt
            worker.context.limits.check("max_job_sequences", sequences + own, "sequences")
            sequences += own
            exchange = worker.exchange(job, Presenter(request, worker.context))
            async with contextlib.aclosing(exchange) as outputs:
                [output] = [output async for output in outputs]
        except WorkerError as error:
            if job.ending or worker.fault:
                raise
            return {"index": index, "error": error.to_dict()}
        return {"index": index, "output": output}

    job.route = job.route or "batch"
    results, size = [], 0
    async with contextlib.aclosing(in_order(run_item, range(len(batch.items)))) as done:
        async for result in done:
            if batch.stream:
                yield batch_output([result])
                continue
            results.append(result)
            if (size := size + len(msgspec.json.encode(result))) > limits.MAX_RESULT_BYTES:
                raise limits.result_too_large()
    if results:
        yield batch_output(results)
