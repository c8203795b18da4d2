"""A batch: several job inputs in one job, each of which succeeds or fails alone."""

from dataclasses import dataclass
from typing import Any

from vllm_worker.jobs import limits
from vllm_worker.jobs.native import SHAPE_FIELDS
from vllm_worker.jobs.parse import as_job
from vllm_worker.jobs.refusals import invalid
from vllm_worker.jobs.request import JobContext, Json
from vllm_worker.jobs.values import as_object, as_type
from vllm_worker.jobs.whole_reply import read_usage


@dataclass(frozen=True)
class Batch:
    items: list[Any]
    shared: Json
    stream: bool

    def input_of(self, index: int) -> Json:
        """An item's own fields win over the shared ones, on whichever side they are."""
        item = self.items[index]
        own = as_job(item if isinstance(item, dict) else {"prompt": item})
        sampling = as_object("sampling_params", own.get("sampling_params"))
        return {name: value for name, value in self.shared.items() if name not in sampling} | own


def read_batch(job_input: object, context: JobContext, *, stream: bool | None) -> Batch | None:
    job = as_job(job_input)
    if job.get("batch") is None or any(job.get(name) for name in SHAPE_FIELDS):
        return None
    items = as_type("batch", job.pop("batch"), {"array"})
    if not items:
        raise invalid('"batch" is empty.', "Give it a list of prompts, or of job inputs.")
    context.limits.check("max_job_sequences", len(items), "items in its batch")
    context.limits.check("max_job_values", limits.check_values(items), "values")
    shared_bytes = len(items) * len(limits.encode_body(job, context.limits))
    context.limits.check("max_job_bytes", shared_bytes, "bytes, if each item has the shared fields")
    job |= as_object("sampling_params", job.pop("sampling_params", None))
    asked = job.pop("stream", None)
    wants_stream = bool(stream) if asked is None else as_type("stream", asked, {"boolean"})
    return Batch(items, job, stream is not False and wants_stream)


def batch_output(results: list[Json]) -> Json:
    counts = [read_usage(result.get("output")) or (0, 0) for result in results]
    return {
        "results": results,
        "failed": sum("error" in result for result in results),
        "usage": {"input": sum(n for n, _ in counts), "output": sum(n for _, n in counts)},
    }
