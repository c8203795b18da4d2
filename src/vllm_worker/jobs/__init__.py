"""Job input to a request for vLLM's app, and its reply to job outputs. No I/O."""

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
