"""Turns a job's input into a request for vLLM's app, and the reply into the job's outputs.

Nothing here does I/O. Start reading at parse.py for the input, and at presenter.py for the reply.

A native job has a `prompt` or `messages`. A routed job names a route and gives its body.
"""

from vllm_worker.jobs.aggregate import Aggregate
from vllm_worker.jobs.parse import parse_http, parse_job
from vllm_worker.jobs.presenter import Presenter
from vllm_worker.jobs.relay import Relay
from vllm_worker.jobs.request import JobContext, Output, Request

__all__ = [
    "Aggregate",
    "JobContext",
    "Output",
    "Presenter",
    "Relay",
    "Request",
    "parse_http",
    "parse_job",
]
