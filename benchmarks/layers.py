"""Our own layers at a GPU's pace: `python -m benchmarks.layers`.

A worker process, held to one core, runs the real job loop, parser and presenter. In vLLM's place
is a script that gives every stream one token on each turn of the event loop.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import uvloop

from tests.harness import ROOT, Endpoint, native_text
from vllm_worker import platform
from vllm_worker.boot.cluster import Cluster
from vllm_worker.boot.phases import Phases
from vllm_worker.boot.worker import Worker
from vllm_worker.engine.call import Message, Receive, Send
from vllm_worker.facts import load_facts
from vllm_worker.jobs import Aggregate
from vllm_worker.settings import load_settings

STREAMS = 256
TOKENS = 1000
_EVENT = (
    b'data: {"id":"cmpl-0123456789abcdef","object":"text_completion","created":1,"model":"m",'
    b'"choices":[{"index":0,"text":" word","logprobs":null,"finish_reason":%s,"stop_reason":null}],'
    b'"usage":{"prompt_tokens":5,"total_tokens":%d,"completion_tokens":%d}}\n\n'
)


class _ScriptedApp:
    def add_api_route(self, *args: Any, **kwargs: Any) -> None:
        pass

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        await receive()
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for count in range(1, TOKENS + 1):
            event = _EVENT % (b'"length"' if count == TOKENS else b"null", count + 5, count)
            await send({"type": "http.response.body", "body": event, "more_body": True})
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def scripted_worker(environment: Mapping[str, str]) -> Worker:
    facts = load_facts()
    routes = {"/v1/completions": frozenset({"POST"})}
    engine: Any = SimpleNamespace(
        app=_ScriptedApp(), routes=routes, context_length=0, dead=False, steps=0, pending=0
    )
    files: Any = SimpleNamespace(
        models=SimpleNamespace(report={}, has_chat_template=False), cache_state="miss"
    )
    return Worker(load_settings(environment, facts), facts, files, engine, Cluster({}), Phases())


async def _work() -> None:
    worker = scripted_worker(os.environ)
    await platform.take_jobs(
        worker.run_job, concurrency=STREAMS, stop=asyncio.Event(), new_aggregate=Aggregate
    )


def measure() -> float:
    """Tokens a second, from the first job's arrival to the last one's result."""
    command = [sys.executable, "-m", "benchmarks.layers", "--worker"]
    job = {"prompt": "Go", "stream": True, "sampling_params": {"max_tokens": TOKENS}}
    with Endpoint(command=command, PYTHONPATH=str(ROOT)) as endpoint:
        endpoint.wait_ready()
        started = time.monotonic()
        ids = [endpoint.run(job) for _ in range(STREAMS)]
        replies = [endpoint.wait(job_id) for job_id in ids]
        seconds = time.monotonic() - started
    assert all(native_text(reply["output"]) == " word" * TOKENS for reply in replies)
    return STREAMS * TOKENS / seconds


if __name__ == "__main__":
    if "--worker" in sys.argv:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        uvloop.run(_work())
    else:
        print(json.dumps({"tokens_per_second": round(measure())}))
