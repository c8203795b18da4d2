"""Puts our delivery under the SDK's own loop, in place of the two functions that it posts with."""

import asyncio
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass

from vllm_worker.runpod_queue.notices import NewNotice
from vllm_worker.runpod_queue.posts import Posts
from vllm_worker.runpod_queue.sdk import sdk_version_fault
from vllm_worker.runpod_queue.sender import Sender


@dataclass
class _Job:
    id: str
    sender: Sender
    failure: Exception | None = None


_current: ContextVar[_Job | None] = ContextVar("sdk_job", default=None)


def replace_sdk_senders(new_notice: NewNotice) -> None:
    """Call it on the SDK's event loop. Raises WorkerError for another version of the SDK."""
    jobs = sys.modules.get("runpod.serverless.modules.rp_job")
    if jobs is None:  # the caller's loop is not the SDK's
        return
    fault = sdk_version_fault()
    if fault:
        raise fault
    http = sys.modules["runpod.serverless.modules.rp_http"]
    senders = _Senders(Posts(http, sys.modules["runpod.http_client"]), new_notice)
    vars(jobs).update(stream_result=senders.stream_result, send_result=senders.send_result)


class _Senders:
    def __init__(self, posts: Posts, new_notice: NewNotice) -> None:
        self._posts, self._new_notice = posts, new_notice
        self._keeper = asyncio.create_task(self._close_with_the_loop())

    async def stream_result(
        self, session: object, job_data: dict[str, object], job: Mapping[str, str]
    ) -> None:
        ours = self._job(job["id"])
        if ours.failure is None:
            try:
                await ours.sender.stream(job_data["output"])
            except Exception as error:
                ours.failure = error  # if it were raised, the SDK would post no result

    async def send_result(
        self,
        session: object,
        job_data: dict[str, object],
        job: Mapping[str, str],
        is_stream: bool = False,
    ) -> None:
        ours = self._job(job["id"])
        _current.set(None)
        if ours.failure is None:
            try:
                await ours.sender.finish(job_data, is_stream=is_stream)
            except Exception as error:
                ours.failure = error
        if ours.failure:
            await ours.sender.fail(ours.failure, refresh_worker="stopPod" in job_data)

    def _job(self, job_id: str) -> _Job:
        """The SDK gives each job a task of its own, so a cancelled one leaves nothing behind."""
        job = _current.get()
        if job is None or job.id != job_id:
            job = _Job(job_id, Sender(self._posts, job_id, self._new_notice))
            _current.set(job)
        return job

    async def _close_with_the_loop(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await self._posts.close()
