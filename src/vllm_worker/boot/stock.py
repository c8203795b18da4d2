"""The stock handler's path in release 0.1.0."""

from vllm_worker.api import handler

__all__ = ["handler"]
