"""Ends an undeliverable stream in the form that its reader expects."""

from typing import Any

from vllm_worker.errors import WorkerError
from vllm_worker.runpod_queue import Notice, notice_like
from vllm_worker.serving.running_job import current_job


def notice_for(output: Any, error: WorkerError) -> Notice:
    """Call it in the job's task, while the job waits at the `yield` of `output`."""
    job = current_job.get()
    if not (job and job.presenter and output is job.last_output):
        return notice_like(output, error)
    event = job.presenter.error_output(error)
    if event is None:
        return Notice(notice_like(output, error).event, is_needed=False)
    if isinstance(event, str) and not _is_whole_events(str(output)):
        return Notice("\n\n" + event)  # ends the event that was going out in slices
    return Notice(event)


def _is_whole_events(text: str) -> bool:
    return text.startswith(("data: ", "event: ")) and text.endswith("\n\n")
