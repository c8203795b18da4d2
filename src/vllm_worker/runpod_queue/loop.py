"""Our job loop. It replaces the SDK's, which sleeps between polls, and wakes on events."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from vllm_worker.runpod_queue import slots
from vllm_worker.runpod_queue.delivery import Aggregate, Delivery, Outputs
from vllm_worker.runpod_queue.intake import Unread, read_jobs
from vllm_worker.runpod_queue.notices import NewNotice, notice_like
from vllm_worker.runpod_queue.posts import describe_failure, status_of
from vllm_worker.runpod_queue.sdk import Sdk
from vllm_worker.runpod_queue.sender import Sender
from vllm_worker.system import timers

logger = logging.getLogger(__name__)
T = TypeVar("T")

ABANDON_SECONDS = 6.0
_POLL_SECONDS = 90.0
_LAST_CALL_SECONDS = 1.0
# The shortest time from one empty poll to the next, for a platform that does not hold them open.
_TAKE_PERIOD = 0.05
_STOP_PERIOD = 0.5
_ERROR_PAUSE = 0.5
_RATE_LIMIT_PAUSE = 5.0
_REMEMBERED_IDS = 1024
_OVERTAKE_SECONDS = 5.0

RunJob = Callable[[dict[str, object]], Outputs]


async def take_jobs(
    run_job: RunJob,
    *,
    concurrency: int,
    stop: asyncio.Event,
    new_aggregate: Callable[[], Aggregate],
    new_notice: NewNotice = notice_like,
    until: asyncio.Event | None = None,
    abandon: asyncio.Event | None = None,
    refresh_worker: bool = False,
    pace: float = 0,
    idle_exit: float | None = None,
) -> None:
    """Take and run jobs until `stop` or `until` is set, then finish those in hand.

    `run_job` yields a job's outputs or its Result, and raises WorkerError to fail it. It is closed
    when the job is cancelled, and a WorkerError is thrown into it when delivery fails it.
    `new_notice` makes the event that ends a stream which cannot go on, though its job does.
    A job that asks for a fresh worker sets `stop`; with `refresh_worker`, all do.
    `abandon` stops intake too, and leaves running jobs six seconds. `pace` is the pause after
    each take. With `idle_exit`, the loop returns once it has asked so long and had no job.
    """
    abandon, until = abandon or asyncio.Event(), until or asyncio.Event()
    async with Sdk() as sdk:

        async def before_post(is_last_job: bool) -> None:
            if is_last_job:
                stop.set()
            # Else a client that sends its next job at once could get this worker again.
            if (is_last_job or abandon.is_set()) and not intake.done():
                await asyncio.wait([intake])

        def new_delivery(job_id: str) -> Delivery:
            return Delivery(Sender(sdk.posts, job_id, new_notice, before_post), refresh_worker)

        loop = _JobLoop(sdk, run_job, new_aggregate, new_delivery, concurrency)
        intake = asyncio.create_task(loop.take(pace, idle_exit))
        cancels = asyncio.create_task(loop.obey_stop_signals())
        stopped = [asyncio.create_task(event.wait()) for event in (stop, until)]
        abandoned = asyncio.create_task(abandon.wait())
        tasks: list[asyncio.Task[object]] = [intake, cancels, *stopped, abandoned]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            # This closes the open poll, which could otherwise still be given a job.
            intake.cancel()
            drained = asyncio.create_task(loop.drain())
            tasks.append(drained)
            await asyncio.wait([drained, abandoned], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([drained], timeout=ABANDON_SECONDS)
            for task in done:
                task.result()
        finally:
            if loop.tasks:
                logger.warning("leaving %d jobs for the platform to hand out", len(loop.tasks))
            tasks += loop.tasks
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


class _JobLoop:
    def __init__(
        self,
        sdk: Sdk,
        run_job: RunJob,
        new_aggregate: Callable[[], Aggregate],
        new_delivery: Callable[[str], Delivery],
        concurrency: int,
    ) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._sdk = sdk
        self._run_job = run_job
        self._new_aggregate = new_aggregate
        self._new_delivery = new_delivery
        self._running: dict[str, asyncio.Task[None]] = {}
        self._slots = slots.Slots(concurrency, slots.WAITING_PLACES)
        self._seen: deque[str] = deque(maxlen=_REMEMBERED_IDS)
        self._stopped_unseen: deque[tuple[str, float]] = deque(maxlen=_REMEMBERED_IDS)
        self._failing: set[str] = set()

    async def take(self, pace: float, idle_exit: float | None) -> None:
        while True:
            await self._slots.wait_until_free()
            reply = await self._await_jobs(idle_exit)
            if not (reply or self.tasks):
                return
            jobs, reply = await read_jobs(reply) if reply else [], b""
            while jobs:
                self._start(jobs.pop(0))
            # Even with no pause, this lets the new jobs start before the next poll is written.
            await asyncio.sleep(pace)

    async def _await_jobs(self, idle_exit: float | None) -> bytes:
        """Empty once `idle_exit` has passed. No limit cuts off a reply that has begun."""

        def take(keep_polling: Callable[[], None]) -> Awaitable[bytes]:
            def on_reply() -> None:
                keep_polling()
                keep_waiting()

            return self._sdk.take(self._slots.free, on_reply)

        reply = None
        with contextlib.suppress(TimeoutError):
            async with timers.timeout(idle_exit) as keep_waiting:
                while not reply:
                    await self._slots.wait_until_free()  # jobs may be back from waiting
                    reply = await self._poll("job intake", take, _TAKE_PERIOD)
        return reply or b""

    async def obey_stop_signals(self) -> None:
        while True:
            stops = await self._poll(
                "cancel poll", lambda _: self._sdk.stop_signals(), _STOP_PERIOD
            )
            for job_id in stops or ():
                task = self._running.pop(job_id, None)
                if task:
                    self._sdk.release(job_id)
                    task.cancel()
                elif job_id not in self._seen:
                    # The two polls use separate connections, so a stop can overtake its job.
                    self._stopped_unseen.append((job_id, time.monotonic()))

    async def drain(self) -> None:
        while self.tasks:
            await asyncio.wait(self.tasks)

    def _start(self, job: dict[str, object]) -> None:
        job_id = job.get("id")
        if not isinstance(job_id, str):
            logger.error("the platform sent a job without an id")
            return
        if job_id in self._running or self._was_just_stopped(job_id):
            return
        task = asyncio.create_task(self._run(job_id, job))
        task.add_done_callback(lambda task: self._end(job_id, task))
        self.tasks.add(task)
        self._running[job_id] = task
        self._seen.append(job_id)
        self._sdk.hold(job_id)

    async def _run(self, job_id: str, job: dict[str, object]) -> None:
        job_input = job.get("input")
        async with self._slots.holding(job_input.size if isinstance(job_input, Unread) else 0):
            await self._new_delivery(job_id).run(lambda: self._run_job(job), self._new_aggregate())

    def _was_just_stopped(self, job_id: str) -> bool:
        for stop in self._stopped_unseen:
            # An older stop belongs to an earlier run of a job that has since been retried.
            if stop[0] == job_id and time.monotonic() - stop[1] < _OVERTAKE_SECONDS:
                self._stopped_unseen.remove(stop)
                return True
        return False

    def _end(self, job_id: str, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        if self._running.get(job_id) is task:
            del self._running[job_id]
            self._sdk.release(job_id)

    async def _poll(
        self, name: str, request: Callable[[Callable[[], None]], Awaitable[T]], period: float
    ) -> T | None:
        """One long poll. A failure counts as an empty reply, and is logged once per outage."""
        started = time.monotonic()
        try:
            # After a long pause the connection may be dead, or may hold a job: it gets a moment.
            async with timers.timeout(_LAST_CALL_SECONDS, after=_POLL_SECONDS) as keep:
                reply = await request(keep)
        except TimeoutError:
            reply = None
        except Exception as error:
            if name not in self._failing:
                logger.warning("%s failed (%s); retrying", name, describe_failure(error))
                self._failing.add(name)
            limited = status_of(error) == 429
            await asyncio.sleep(_RATE_LIMIT_PAUSE if limited else _ERROR_PAUSE)
            return None
        if name in self._failing:
            logger.info("%s works again", name)
            self._failing.remove(name)
        if not reply:
            await asyncio.sleep(started + period - time.monotonic())
        return reply
