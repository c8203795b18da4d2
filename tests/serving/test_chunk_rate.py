import asyncio

from testbed.harness import native_text
from testbed.scripted_engine import runner_on, scripted_worker
from vllm_worker.serving import worker


def test_the_bound_merges_middle_chunks_and_delays_neither_first_nor_last(monkeypatch):
    monkeypatch.setattr(worker, "CHUNKS_PER_SECOND", 1 / 3600)
    job = {"id": "a", "input": {"prompt": "Go", "stream": True, "max_tokens": 100}}

    async def stream():
        async with asyncio.timeout(60):
            return [chunk async for chunk in runner_on(scripted_worker()).run_job(job)]

    first, last = asyncio.run(stream())
    assert native_text([first]) == " word"
    assert native_text([last]) == " word" * 99
