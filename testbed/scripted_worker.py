"""A worker process with a script where the engine would be. `--stock` uses the SDK's own loop.

A job's input may hold `outputs` (a list to yield), `pause` (seconds before each), `size`
(yield a string of that length first), `fail` (an error code) and `exit` (a process exit code).
"""

import asyncio
import functools
import os
import signal
import sys
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

from vllm_worker import runpod_queue
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system.logs import configure_logging

if TYPE_CHECKING:
    from testbed.harness import Endpoint

COMMAND = (sys.executable, __file__)


def kill_worker(endpoint: "Endpoint") -> None:
    """Ends a test's wait: the SDK's own loop outlives SIGTERM for as long as its poll is open."""
    os.kill(endpoint.worker.pid, signal.SIGKILL)
    endpoint.wait_exit()


class ListAggregate:
    def __init__(self) -> None:
        self._outputs: list[Any] = []

    def add(self, output: Any) -> None:
        self._outputs.append(output)

    def outputs(self) -> list[Any]:
        return self._outputs


async def run_script(job: dict[str, Any]) -> AsyncGenerator[Any, None]:
    script = job["input"].get("openai_input", job["input"])
    if "size" in script:
        yield "x" * script["size"]
    for output in script.get("outputs", []):
        if "pause" in script:
            await asyncio.sleep(script["pause"])
        yield output
    if "fail" in script:
        raise WorkerError(
            script["fail"], script.get("say", "It was scripted."), "Change it.", Blame.REQUEST
        )
    if "exit" in script:
        os._exit(script["exit"])


async def run_on_sdk_loop(job: dict[str, Any]) -> AsyncGenerator[Any, None]:
    _replace_senders_once()
    async for output in run_script(job):
        yield output


@functools.cache
def _replace_senders_once() -> None:
    runpod_queue.replace_sdk_senders(runpod_queue.notice_like)


async def serve(concurrency: int) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    await runpod_queue.take_jobs(
        run_script, concurrency=concurrency, stop=stop, new_aggregate=ListAggregate
    )


if __name__ == "__main__":
    configure_logging()
    slots = int(os.environ.get("MAX_CONCURRENCY", "30"))
    if "--stock" in sys.argv:
        runpod_queue.start_sdk_loop(run_on_sdk_loop, slots)
    else:
        asyncio.run(serve(slots))
