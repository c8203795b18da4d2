"""A whole worker process on the real request path, with a script in vLLM's place.

A prompt's reply is that prompt. One that starts with "slow" takes `SLOW_SECONDS`.
"""

import asyncio
import dataclasses
import json
import os
import sys

from testbed.harness import ROOT
from testbed.scripted_engine import runner_on, scripted_worker
from vllm_worker import runpod_queue
from vllm_worker.serving import tracing
from vllm_worker.system.logs import configure_logging

COMMAND = (
    sys.executable,
    "-c",
    f"import sys; sys.path.append({str(ROOT)!r}); import {__name__} as m; m.main()",
)


async def _echo(scope, receive, send):
    if scope["path"] == "/worker/status":
        reply = {"has_own_handler": False, "load": {"max_concurrency": 30}}
    else:
        prompt = json.loads((await receive())["body"])["prompt"]
        if prompt.startswith("slow"):
            await asyncio.sleep(float(os.environ.get("SLOW_SECONDS", "0.3")))
        reply = {
            "choices": [{"text": prompt}],
            "usage": {"prompt_tokens": 2, "completion_tokens": 1},
        }
        reply["object"] = "text_completion"
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(reply).encode()})


async def _serve():
    worker = scripted_worker(os.environ, _echo)
    routes = {**worker.context.routes, "/worker/status": frozenset({"GET"})}
    worker.context = dataclasses.replace(worker.context, routes=routes, has_chat_template=False)
    tracing.start(os.environ)
    runner = runner_on(worker)
    await runpod_queue.take_jobs(
        runner.run_job, concurrency=30, stop=asyncio.Event(), new_aggregate=runner.new_aggregate
    )


def main():
    configure_logging()
    asyncio.run(_serve())
