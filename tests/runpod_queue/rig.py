"""The job loop in this process, over the real SDK transport to a local endpoint."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from testbed.scripted_worker import ListAggregate, run_script
from vllm_worker.emulator import LocalEndpoint
from vllm_worker.emulator.queue import Job, Status
from vllm_worker.runpod_queue import take_jobs

FOREVER = {"outputs": [1] * 10_000, "pause": 0.01}


class Rig:
    def __init__(self) -> None:
        self.endpoint = LocalEndpoint()
        self.queue, self.faults = self.endpoint.queue, self.endpoint.worker_api
        self.stop, self.abandon = asyncio.Event(), asyncio.Event()
        self.started: list[str] = []
        self.closed: list[str] = []
        self.yielded = 0
        self.task: asyncio.Task[None] | None = None

    def start(self, run_job: Any = None, **options: Any) -> asyncio.Task[None]:
        options = {"concurrency": 4, "new_aggregate": ListAggregate, **options}
        self.task = asyncio.create_task(
            take_jobs(run_job or self._run, stop=self.stop, abandon=self.abandon, **options)
        )
        return self.task

    def submit(self, script: dict[str, Any], timeout: float = 60) -> Job:
        return self.queue.submit(script, timeout)

    async def finish(self, script: dict[str, Any]) -> Job:
        job = self.submit(script)
        await until(lambda: job.is_final)
        return job

    async def _run(self, job: dict[str, Any]) -> Any:
        self.started.append(job["id"])
        try:
            async for output in run_script(job):
                self.yielded += 1
                yield output
        finally:
            self.closed.append(job["id"])


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def code_of(job: Job) -> str:
    assert job.status is Status.FAILED
    return json.loads(job.result["error"])["code"]
