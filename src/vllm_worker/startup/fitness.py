"""The SDK's checks of the host, run beside vLLM's import."""

import asyncio

from vllm_worker import runpod_queue
from vllm_worker.system import fork_safety
from vllm_worker.system.child_process import Child, Report


class FitnessCheck:
    def __init__(self) -> None:
        # A spawned child would not have the checks that the owner's file registered.
        self._child = None if fork_safety.hazard() else Child("checks the host", _check)

    async def wait(self) -> None:
        """It allocates on the GPU, so it must be over before vLLM measures memory."""
        if self._child is None:
            await asyncio.to_thread(runpod_queue.run_fitness_checks)
            return
        self._child.receive()
        self._child.stop()


def _check(report: Report[None]) -> None:
    runpod_queue.run_fitness_checks()
    report(None)
