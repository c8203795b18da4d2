"""Puts our delivery under the SDK's own loop, in place of the two functions that it posts with."""

import asyncio
import inspect
import logging
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from vllm_worker.runpod_queue.notices import NewNotice
from vllm_worker.runpod_queue.posts import Posts
from vllm_worker.runpod_queue.sender import Sender

logger = logging.getLogger(__name__)

_PARAMETERS = {
    "stream_result": ["session", "job_data", "job"],
    "send_result": ["session", "job_data", "job", "is_stream"],
}


@dataclass
class _Job:
    id: str
    sender: Sender
    failure: Exception | None = None


_current: ContextVar[_Job | None] = ContextVar("sdk_job", default=None)


def replace_sdk_senders(new_notice: NewNotice) -> None:
    """Call it on the SDK's event loop. An SDK that is built otherwise keeps its own."""
    jobs = sys.modules.get("runpod.serverless.modules.rp_job")
    if jobs is None:
        return
    try:
        for name, parameters in _PARAMETERS.items():
            if list(inspect.signature(getattr(jobs, name)).parameters) != parameters:
                raise AttributeError(name)
        http = sys.modules["runpod.serverless.modules.rp_http"]
        senders = _Senders(Posts(http, sys.modules["runpod.http_client"]), new_notice)
    except (AttributeError, KeyError):
        logger.warning("This SDK posts outputs its own way, so a stream may lose or repeat some.")
        return
    for name in _PARAMETERS:
        setattr(jobs, name, getattr(senders, name))


class _Senders:
    def __init__(self, posts: Posts, new_notice: NewNotice) -> None:
        self._posts, self._new_notice = posts, new_notice
        self._keeper = asyncio.create_task(self._close_with_the_loop())

    async def stream_result(self, session: Any, job_data: Any, job: Any) -> None:
        ours = self._job(job["id"])
        if ours.failure is None:
            try:
                await ours.sender.stream(job_data["output"])
            except Exception as error:
                ours.failure = error  # if it were raised, the SDK would post no result

    async def send_result(
        self, session: Any, job_data: Any, job: Any, is_stream: bool = False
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
