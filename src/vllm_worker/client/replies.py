"""Reads an endpoint's replies: a job's output, its tokens, or the error that it stands for."""

import contextlib
import json
import re
from typing import NotRequired, TypedDict

import requests

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError

_NO_WORKER = re.compile(r"no workers? (is |are )?available", re.IGNORECASE)


class Job(TypedDict):
    status: str
    output: NotRequired[object]
    error: NotRequired[object]
    executionTime: NotRequired[float | None]


def tokens_in(output: object) -> int:
    if not isinstance(output, dict):
        raise TypeError("a part of a stream is neither text nor an object")
    error = output.get("error") or output.get("failure")
    if error:
        raise error_from(error)
    usage = output.get("usage") or {}
    return int(usage.get("output") or usage.get("completion_tokens") or 0)


def output_of(job: Job) -> object:
    """A handler that yields has a list for its output. One of a single item is unpacked."""
    output, error = job.get("output"), job.get("error")
    if job["status"] == "COMPLETED":
        return output[0] if isinstance(output, list) and len(output) == 1 else output
    if job["status"] == "TIMED_OUT":
        message = "The job was still running at the endpoint's job timeout."
        raise WorkerError(Code.REQUEST_TIMEOUT, message, "Ask for less, or raise job_timeout.")
    raise error_from(error or f"it is {job['status']}")


def error_from(error: object) -> WorkerError:
    """The worker's own error, or else one that quotes what RunPod or a handler said."""
    text = error if isinstance(error, str) else json.dumps(error)
    message = f"The job failed: {text[:300]}"
    return _error_in(text) or WorkerError(Code.JOB_FAILED, message, "", Blame.HOST)


def error_of_reply(reply: requests.Response) -> WorkerError:
    """The worker's own error, or else one for the reply's HTTP status."""
    return _error_in(reply.text) or _refusal(reply)


def _error_in(text: str) -> WorkerError | None:
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        error = json.loads(text)
        error = error.get("error", error)
        blame = Blame.DEPLOYMENT if error.get("status") == 503 else Blame.REQUEST
        blame = Blame.HOST if error.get("retryable") else blame
        return WorkerError(str(error["code"]), error["message"], error.get("hint", ""), blame)
    return None


def _refusal(reply: requests.Response) -> WorkerError:
    message = f"The endpoint answered with HTTP {reply.status_code}: {reply.text[:300]}"
    if _NO_WORKER.search(reply.text):  # a load balancer says so while its first worker starts
        return WorkerError(Code.STARTING, message, "", Blame.HOST)
    if reply.status_code >= 500:
        hint = "Read the workers' logs, and try again."
        return WorkerError(Code.RUNPOD_UNREACHABLE, message, hint, Blame.HOST)
    hint = "Check the endpoint's id." if reply.status_code == 404 else "Read the workers' logs."
    return WorkerError(Code.RUNPOD_REFUSED, message, hint, status=reply.status_code)
