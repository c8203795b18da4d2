"""Parses a job's JSON, after checking that doing so will not take too much memory."""

import json
import re

from vllm_worker.jobs.refusals import invalid
from vllm_worker.jobs.request import JobContext
from vllm_worker.jobs.size_limits import too_deep
from vllm_worker.limits import JobLimits, exceeded

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"', re.DOTALL)


def read_json(data: bytes, context: JobContext) -> object:
    limits = context.limits
    limits.check("max_job_bytes", len(data), "bytes")
    if len(data) > limits.max_job_values:
        _check_counts(data, limits, context.context_length or 0)
    try:
        return json.loads(data)
    except RecursionError:
        raise too_deep() from None
    except (json.JSONDecodeError, UnicodeError):
        raise invalid("The body is not valid JSON.", "Send a JSON object in UTF-8.") from None
    except ValueError:  # Python reads no integer of over 4,300 digits
        raise invalid(
            "The input holds an integer of over 64 bits.", "Send a smaller one."
        ) from None


def _check_counts(data: bytes, limits: JobLimits, context_length: int) -> None:
    """Refuses JSON with too many values, without parsing it.

    A parsed value takes up to 30 times its size as text. The counts here never overestimate.
    """
    most_strings = 2 * limits.max_job_values + 1  # each value may have a key
    bare, strings = _STRING.subn(b"", data, most_strings)
    if strings == most_strings:
        raise exceeded("The job has too many values", limits.max_job_values, "MAX_JOB_VALUES")
    keys = bare.count(b":")
    fractions = max(bare.count(b"."), bare.count(b"e") - bare.count(b"ue") - bare.count(b"se"))
    values = bare.count(b"[") + bare.count(b"{") + fractions + strings - keys
    limits.check("max_job_values", max(values, keys), "values or more")
    longest = max(part.count(b",") for part in bare.split(b"[")) + 1
    if longest > context_length:
        limits.check("max_job_values", longest - keys, "values in one list")
