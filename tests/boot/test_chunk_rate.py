import asyncio

from benchmarks import layers
from tests.harness import MODEL, native_text
from vllm_worker.boot import worker


def test_the_bound_merges_middle_chunks_and_delays_neither_first_nor_last(monkeypatch):
    monkeypatch.setattr(worker, "CHUNKS_PER_SECOND", 1 / 3600)
    monkeypatch.setattr(layers, "TOKENS", 100)
    job = {"id": "a", "input": {"prompt": "Go", "stream": True}}

    async def stream():
        async with asyncio.timeout(60):
            scripted = layers.scripted_worker({"MODEL_NAME": MODEL})
            return [chunk async for chunk in scripted.run_job(job)]

    first, last = asyncio.run(stream())
    assert native_text([first]) == " word"
    assert native_text([last]) == " word" * 99
