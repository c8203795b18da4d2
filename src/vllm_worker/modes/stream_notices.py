"""Ends an undeliverable stream in the form that its reader expects."""

from vllm_worker.errors import WorkerError
from vllm_worker.runpod_queue import Notice, notice_like
from vllm_worker.serving.job_scope import current_scope


def notice_for(output: object, error: WorkerError) -> Notice:
    """Call it in the job's task, while the job waits at the `yield` of `output`."""
    scope = current_scope.get()
    job = scope.job if scope else None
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
