"""Emulates RunPod's job queue: the jobs, their states, and the transitions between them."""

import asyncio
import contextlib
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import StrEnum

from vllm_worker.emulator.webhooks import Webhooks

RETENTION_SECONDS = 30 * 60
MAX_HAND_OUTS = 2
# A job counts as lost after this many heartbeats that do not list it. One is not enough, because it
# may have been sent before the job arrived.
MISSED_HEARTBEATS = 2


class Status(StrEnum):
    IN_QUEUE = "IN_QUEUE"
    IN_PROGRESS = "IN_PROGRESS"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    TIMED_OUT = "TIMED_OUT"


class Changes:
    """Lets tasks wait until a condition holds. Call `announce` after every change of state."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def announce(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait_until(self, condition: Callable[[], object], timeout: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._event.wait()


@dataclass(eq=False)
class Job:
    input: object
    execution_timeout: float
    webhook: str | None = None
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    status: Status = Status.IN_QUEUE
    queued_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    ended_at: float | None = None
    worker_id: str | None = None
    hand_outs: int = 0
    missed_heartbeats: int = 0
    unread_chunks: list[object] = field(default_factory=list)
    result: dict[str, object] = field(default_factory=dict)
    # Every result a worker sent, late ones included, so that tests can count them.
    results_received: int = 0
    changes: Changes = field(default_factory=Changes)
    timer: asyncio.TimerHandle | None = None

    @property
    def is_final(self) -> bool:
        return self.status not in (Status.IN_QUEUE, Status.IN_PROGRESS)

    def drain(self) -> list[object]:
        chunks, self.unread_chunks = self.unread_chunks, []
        return chunks

    def describe(self) -> dict[str, object]:
        view: dict[str, object] = {"id": self.id, "status": self.status, **self.result}
        if self.started_at is not None:
            view["workerId"] = self.worker_id
            view["delayTime"] = round((self.started_at - self.queued_at) * 1000)
            if self.ended_at is not None:
                view["executionTime"] = round((self.ended_at - self.started_at) * 1000)
        return view


class JobQueue:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.waiting: deque[Job] = deque()
        self.running: set[Job] = set()
        self.stop_signals: defaultdict[str, list[str]] = defaultdict(list)
        self.workers: set[str] = set()
        self.totals: Counter[str] = Counter()
        self.changes = Changes()
        self.webhooks = Webhooks()

    def submit(
        self, job_input: object, execution_timeout: float, webhook: str | None = None
    ) -> Job:
        job = Job(job_input, execution_timeout, webhook)
        self.jobs[job.id] = job
        self.waiting.append(job)
        self.changes.announce()
        return job

    def hand_out(self, worker_id: str, count: int) -> list[Job]:
        jobs = [self.waiting.popleft() for _ in range(min(count, len(self.waiting)))]
        for job in jobs:
            job.status, job.worker_id = Status.IN_PROGRESS, worker_id
            job.started_at = time.monotonic()
            job.hand_outs += 1
            job.missed_heartbeats = 0
            self.running.add(job)
            self._set_timer(job, job.execution_timeout, self._time_out)
        return jobs

    def add_chunk(self, job: Job, output: object) -> None:
        job.unread_chunks.append(output)
        job.changes.announce()

    def finish(self, job: Job, status: Status, **result: object) -> None:
        if job.status is Status.IN_QUEUE:
            self.waiting.remove(job)
        self.running.discard(job)
        job.status, job.result, job.ended_at = status, result, time.monotonic()
        self.totals[status] += 1
        self._set_timer(job, RETENTION_SECONDS, lambda job: self.jobs.pop(job.id))
        if job.webhook:
            self.webhooks.call(
                job.webhook, job.describe() | {"input": job.input, "webhook": job.webhook}
            )
        job.changes.announce()

    def cancel(self, job: Job) -> None:
        if not job.is_final:
            self._signal_stop(job)
            self.finish(job, Status.CANCELLED)

    def retry(self, job: Job) -> None:
        job.hand_outs, job.queued_at = 0, time.monotonic()
        self.waiting.append(job)
        self._requeued(job)

    def purge(self) -> int:
        purged = list(self.waiting)
        for job in purged:
            self.finish(job, Status.CANCELLED)
        return len(purged)

    def heartbeat(self, worker_id: str, job_ids: Collection[str]) -> None:
        for job in self._held_by(worker_id):
            job.missed_heartbeats = 0 if job.id in job_ids else job.missed_heartbeats + 1
            if job.missed_heartbeats >= MISSED_HEARTBEATS:
                self._lose(job)

    def worker_left(self, worker_id: str) -> None:
        self.workers.discard(worker_id)
        self.stop_signals.pop(worker_id, None)
        for job in self._held_by(worker_id):
            self._lose(job)

    def _held_by(self, worker_id: str) -> list[Job]:
        """Returns a worker's jobs, newest first, so that requeueing each at the head keeps their
        order.
        """
        held = (job for job in self.running if job.worker_id == worker_id)
        return sorted(held, key=lambda job: job.queued_at, reverse=True)

    def _lose(self, job: Job) -> None:
        if job.hand_outs >= MAX_HAND_OUTS:
            self.finish(job, Status.FAILED, error="two workers vanished while running this job")
            return
        self.running.discard(job)
        self.waiting.appendleft(job)
        self._requeued(job)

    def _requeued(self, job: Job) -> None:
        job.status, job.result, job.unread_chunks = Status.IN_QUEUE, {}, []
        job.worker_id = job.started_at = job.ended_at = None
        if job.timer:
            job.timer.cancel()
        self.totals["retried"] += 1
        job.changes.announce()
        self.changes.announce()

    def _time_out(self, job: Job) -> None:
        self._signal_stop(job)
        self.finish(job, Status.TIMED_OUT, error="executionTimeout exceeded")

    def _signal_stop(self, job: Job) -> None:
        if job.worker_id is not None:
            self.stop_signals[job.worker_id].append(job.id)
            self.changes.announce()

    @staticmethod
    def _set_timer(job: Job, seconds: float, action: Callable[[Job], object]) -> None:
        if job.timer:
            job.timer.cancel()
        job.timer = asyncio.get_running_loop().call_later(seconds, action, job)
