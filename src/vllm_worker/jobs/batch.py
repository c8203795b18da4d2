"""Reads a batch: several job inputs in one job, each of which succeeds or fails on its own."""

from dataclasses import dataclass
from typing import cast

from vllm_worker.jobs import size_limits
from vllm_worker.jobs.nested_fields import SHAPE_FIELDS, as_fields, flatten_job
from vllm_worker.jobs.parse import as_job
from vllm_worker.jobs.refusals import invalid
from vllm_worker.jobs.request import JobContext, Json
from vllm_worker.jobs.spellings import is_given, meaning_of
from vllm_worker.jobs.structured_output import CONSTRAINT_FIELDS
from vllm_worker.jobs.values import as_type
from vllm_worker.jobs.whole_reply import read_usage

_NESTS = ("sampling_params", "extra_body", "openai_input", "body")


@dataclass(frozen=True)
class Batch:
    items: list[object]
    shared: Json
    stream: bool
    warnings: tuple[str, ...]  # about the shared fields

    def input_of(self, index: int) -> Json:
        """Returns one item's input, with the shared fields added.

        The item's own fields win, even if they are nested or have another name for the same
        setting.
        """
        own = input_in(self.items[index])
        taken = _settings_in(own)
        return {
            name: value for name, value in self.shared.items() if _setting(name) not in taken
        } | own

    def result_of(self, index: int, **outcome: object) -> Json:
        item = self.items[index]
        has_id = isinstance(item, dict) and "custom_id" in item
        echoed = {"custom_id": cast(Json, item)["custom_id"]} if has_id else {}
        return {"index": index, **echoed, **outcome}


def input_in(item: object) -> Json:
    """The job input in an item, which is a prompt, an input, or a row of OpenAI's batch format."""
    if not isinstance(item, dict):
        return {"prompt": item}
    row = as_job({name: value for name, value in item.items() if name != "custom_id"})
    if "url" in row and "body" in row:
        row["route"] = row.pop("url")
    return row


def _setting(name: str) -> str:
    """Returns the setting that a field controls.

    All constraints on the output count as one setting, because a request can have only one.
    """
    meaning = meaning_of(name)
    return "structured_outputs" if meaning in CONSTRAINT_FIELDS else meaning


def _settings_in(fields: Json) -> set[str]:
    settings = {_setting(name) for name, value in fields.items() if is_given(value)}
    for name in fields.keys() & _NESTS:
        settings |= _settings_in(as_fields(name, fields[name]))
    return settings


def read_batch(job_input: object, context: JobContext, *, stream: bool | None) -> Batch | None:
    """Returns None if the job is not a batch."""
    job = as_job(job_input)
    if job.get("batch") is None or any(job.get(name) for name in SHAPE_FIELDS):
        return None
    items = as_type("batch", job.pop("batch"), {"array"})
    if not items:
        raise invalid('"batch" is empty.', "Give it a list of prompts, or of job inputs.")
    context.limits.check("max_job_sequences", len(items), "items in its batch")
    context.limits.check("max_job_values", size_limits.check_values(items), "values")
    shared_bytes = len(items) * len(size_limits.encode_body(job, context.limits))
    context.limits.check("max_job_bytes", shared_bytes, "bytes, if each item has the shared fields")
    warnings: list[str] = []
    job = flatten_job(job, warnings)
    asked = job.pop("stream", None)
    wants_stream = bool(stream) if asked is None else as_type("stream", asked, {"boolean"})
    return Batch(items, job, stream is not False and wants_stream, tuple(warnings))


def batch_output(results: list[Json]) -> Json:
    """Returns a batch's output: its results, the number that failed, and the total usage."""
    counts = [read_usage(result.get("output")) or (0, 0) for result in results]
    return {
        "results": results,
        "failed": sum("error" in result for result in results),
        "usage": {"input": sum(n for n, _ in counts), "output": sum(n for _, n in counts)},
    }
