"""Jobs that wait for a fetch lend their slots, and take them back in turn."""

import asyncio

import pytest

from tests.runpod_queue.rig import until
from vllm_worker.emulator.queue import Status
from vllm_worker.runpod_queue import Slots, step_aside

pytestmark = pytest.mark.anyio


async def test_waiting_jobs_starve_no_other_and_never_run_past_the_limit(rig):
    fetched, running, counts = asyncio.Event(), set(), []

    async def wait():
        async with step_aside():
            await fetched.wait()

    async def run_job(job):
        await asyncio.gather(*(wait() for _ in range(job["input"]["waits"])))
        running.add(job["id"])
        counts.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(job["id"])
        yield 1

    waiting = [rig.submit({"waits": 1 + number % 2}) for number in range(10)]
    rig.start(run_job, concurrency=2)
    assert (await rig.finish({"waits": 0})).status is Status.COMPLETED
    rig.queue.cancel(waiting.pop())
    waiting += [rig.submit({"waits": 0}) for _ in range(2)]
    fetched.set()
    await until(lambda: all(job.status is Status.COMPLETED for job in waiting))
    assert max(counts) == 2


async def test_the_room_is_bounded_by_the_size_of_inputs_and_a_cancel_frees_it():
    slots, had_room = Slots(9, waiting_places=5), []

    async def job(input_bytes):
        async with slots.holding(input_bytes), step_aside() as has_room:
            had_room.append(has_room)
            await asyncio.Event().wait()

    jobs = [asyncio.create_task(job(size)) for size in (4_000_000, 2_000_000, 10, 10)]
    await asyncio.sleep(0)
    assert (had_room, slots.free) == ([True, False, True, False], 7)
    for task in jobs:
        task.cancel()
    await asyncio.wait(jobs)
    assert slots.free == 9
