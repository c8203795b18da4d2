"""Flattens a job's fields, which may be at its top level, in `sampling_params` or `extra_body`."""

from vllm_worker.codes import Code
from vllm_worker.jobs.refusals import refuse
from vllm_worker.jobs.request import Json
from vllm_worker.jobs.spellings import is_given, meaning_of, warn_of_conflict
from vllm_worker.jobs.values import as_object, put

NATIVE_FIELDS = ("prompt", "messages", "sampling_params", "apply_chat_template")
ROUTE_FIELDS = ("openai_route", "openai_input", "route", "body", "method")
SHAPE_FIELDS = ("prompt", "messages", *ROUTE_FIELDS)
TRACE_FIELDS = ("traceparent", "tracestate")  # they are read before a job is parsed
# worker-vllm's clients still send these. They have no effect, because chunks are sized
# automatically and a whole reply has both formats.
_OLD_FIELDS = ("max_batch_size", "min_batch_size", "batch_size_growth_factor", "use_openai_format")
# worker-vllm reads these few from the top level, and the rest from "sampling_params".
_READ_AT_THE_TOP = (*NATIVE_FIELDS, "stream")
# Each field is examined several times on the event loop that all jobs share, so their number is
# limited.
_MOST_FIELDS = 1000


def as_fields(name: str, value: object) -> Json:
    """Returns a copy of the JSON object `value`, after checking how many fields it has."""
    fields = as_object(name, value)
    if len(fields) > _MOST_FIELDS:
        message = f'"{name}" has {len(fields):,} fields; the limit is {_MOST_FIELDS:,}.'
        raise refuse(Code.LIMIT_EXCEEDED, message, "Put data of your own inside one field.")
    return fields


def overlay(lower: Json, upper: Json, where: str, warnings: list[str]) -> Json:
    """Merges two sets of fields. `upper` wins, even if `lower` has another name for the setting.

    `where` describes the place of `upper`, for the warning about a conflict.
    """
    if not (lower and upper):
        return _without_nulls(lower) | upper
    given = {meaning_of(name): value for name, value in upper.items() if is_given(value)}
    fields = dict(upper)
    for name, value in lower.items():
        meaning = meaning_of(name)
        if meaning in given and is_given(value):
            warn_of_conflict(name, value, given[meaning], f"the one {where}", warnings)
        elif meaning not in given and value is not None:
            fields[name] = value
    return fields


def flatten_job(job: Json, warnings: list[str]) -> Json:
    """Flattens a native job, and drops the fields that are null."""
    outer = _without_nulls(job)
    inner = _without_nulls(as_fields("sampling_params", outer.pop("sampling_params", None)))
    top = {name: outer.pop(name) for name in _READ_AT_THE_TOP if name in outer}
    fields = overlay(outer, inner, 'in "sampling_params"', warnings)
    return _unwrapped(overlay(fields, top, "at the top level", warnings))


def flatten_body(body: Json, warnings: list[str]) -> Json:
    """Flattens a route's body. Nulls are kept, since a null "max_tokens" differs from none."""
    outer = dict(body)
    inner = as_fields("sampling_params", outer.pop("sampling_params", None))
    return _unwrapped(overlay(inner, outer, 'outside "sampling_params"', warnings))


def _unwrapped(fields: Json) -> Json:
    # OpenAI's clients unpack extra_body themselves; JSON written by hand keeps the wrapper.
    extra = as_fields("extra_body", fields.pop("extra_body", None))
    for name, value in _without_nulls(extra).items():
        put(fields, name, value)
    for name in (*_OLD_FIELDS, *TRACE_FIELDS):
        fields.pop(name, None)
    return fields


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
