"""A local stand-in for RunPod's API, for development and tests. Not for production."""

from vllm_worker.endpoint.server import LocalEndpoint
from vllm_worker.endpoint.supervisor import LOOPBACK_ONLY, Supervisor, WorkerProcess

__all__ = ["LOOPBACK_ONLY", "LocalEndpoint", "Supervisor", "WorkerProcess"]
