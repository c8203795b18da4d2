"""The RunPod SDK's fitness checks of the host, which run while vLLM is imported."""

import asyncio

from vllm_worker import runpod_queue
from vllm_worker.system import fork_safety
from vllm_worker.system.child_process import Child, Report


class FitnessCheck:
    """Runs until it has passed once. Later, vLLM may have opened CUDA, and a fork could not."""

    def __init__(self, *, is_needed: bool) -> None:
        self._is_needed = is_needed
        self._child: Child[None] | None = None

    def begin(self) -> None:
        # A spawned child would not have the checks that the owner's file registered.
        can_fork = not fork_safety.hazard()
        self._child = Child("checks the host", _check) if self._is_needed and can_fork else None

    async def wait(self) -> None:
        """The checks allocate on the GPU, so they must be over before vLLM measures memory."""
        if self._child:
            self._child.result()
        elif self._is_needed:
            await asyncio.to_thread(runpod_queue.run_fitness_checks)
        self._is_needed = False


def _check(report: Report[None]) -> None:
    runpod_queue.run_fitness_checks()
    report(None)
