import asyncio
import json
from types import SimpleNamespace

from vllm_worker.errors import Blame, WorkerError
from vllm_worker.jobs import Aggregate
from vllm_worker.runpod_queue import loop


def test_the_open_poll_is_closed_before_a_lost_engine_is_reported(monkeypatch):
    happened = []

    async def work():
        polling, lost, jobs = asyncio.Event(), asyncio.Event(), [{"id": "a"}]

        async def take(count, on_reply):
            if jobs:
                return json.dumps(jobs.pop()).encode()
            polling.set()
            try:
                await asyncio.Event().wait()
            finally:
                happened.append("poll closed")

        async def post(job_id, body):
            happened.append("posted")

        async def run_job(job):
            await polling.wait()
            lost.set()
            yield "the error event"
            raise WorkerError("engine_died", "It died.", "Retry.", Blame.HOST)

        class Sdk(SimpleNamespace):
            async def __aenter__(self):
                return self

            async def __aexit__(self, *_):
                pass

        posts = SimpleNamespace(chunk=post, result=post)
        sdk = Sdk(take=take, posts=posts, stop_signals=asyncio.Event().wait)
        sdk.hold = sdk.release = lambda job_id: None
        monkeypatch.setattr(loop, "Sdk", lambda: sdk)
        await loop.take_jobs(
            run_job, concurrency=2, stop=asyncio.Event(), new_aggregate=Aggregate, abandon=lost
        )

    asyncio.run(work())
    assert happened == ["poll closed", "posted", "posted"]
