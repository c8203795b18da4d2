"""The worker's side of RunPod: the only package that imports the SDK, and only when called."""

from vllm_worker.runpod_queue.delivery import Result
from vllm_worker.runpod_queue.intake import Unread
from vllm_worker.runpod_queue.loop import take_jobs
from vllm_worker.runpod_queue.notices import Notice, notice_like
from vllm_worker.runpod_queue.progress import report_progress
from vllm_worker.runpod_queue.sdk import (
    keep_outputs_out_of_the_log,
    run_fitness_checks,
    sdk_version_fault,
    start_sdk_loop,
)
from vllm_worker.runpod_queue.sdk_senders import replace_sdk_senders
from vllm_worker.runpod_queue.slots import Slots, step_aside

__all__ = [
    "Notice",
    "Result",
    "Slots",
    "Unread",
    "keep_outputs_out_of_the_log",
    "notice_like",
    "replace_sdk_senders",
    "report_progress",
    "run_fitness_checks",
    "sdk_version_fault",
    "start_sdk_loop",
    "step_aside",
    "take_jobs",
]
