"""A local stand-in for RunPod's API, for development and tests. Not for production."""

from vllm_worker.emulator.server import LocalEndpoint
from vllm_worker.emulator.supervisor import LOOPBACK_ONLY, Supervisor, WorkerProcess

__all__ = ["LOOPBACK_ONLY", "LocalEndpoint", "Supervisor", "WorkerProcess"]
