"""The worker's side of RunPod: the only package that imports the SDK, and only when called."""

from vllm_worker.platform.loop import take_jobs
from vllm_worker.platform.sdk import run_fitness_checks, sdk_is_tested, start_stock

__all__ = ["run_fitness_checks", "sdk_is_tested", "start_stock", "take_jobs"]
