"""Runs a worker process as RunPod runs a container.

A worker that has exited is started again when a job is waiting. Any process that it leaves behind
is killed.
"""

import asyncio
import contextlib
import ctypes
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO

import psutil

from vllm_worker.emulator.server import HOST, LocalEndpoint

logger = logging.getLogger(__name__)

# Without these, the SDK's fitness checks and vLLM dial outside addresses.
LOOPBACK_ONLY = {
    "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
    "RUNPOD_SKIP_GPU_CHECK": "true",
    "VLLM_HOST_IP": HOST,
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
_LONGEST_RESTART_DELAY = 30.0
_ORPHAN_GRACE_SECONDS = 2.0
_PR_SET_PDEATHSIG = 1


@dataclass
class WorkerProcess:
    id: str
    pid: int
    exit_code: int | None = None
    exited_at: float | None = None  # time.monotonic()
    orphans: list[str] = field(default_factory=list)  # processes that outlived it and were killed
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class Supervisor:
    def __init__(
        self,
        endpoint: LocalEndpoint,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        restart: bool = True,
        log: IO[bytes] | None = None,
    ) -> None:
        self.workers: list[WorkerProcess] = []
        self._endpoint = endpoint
        self._command = command
        self._environment = environment
        self._restart = restart
        self._log = log

    async def start(self) -> None:
        self._task = asyncio.create_task(self._supervise(await self._spawn()))

    async def stop(self, grace: float) -> None:
        """SIGTERM, then SIGKILL after `grace` seconds. Returns when no process is left."""
        self._restart = False
        self._endpoint.queue.changes.announce()
        self.signal_worker(signal.SIGTERM)
        while not (await asyncio.wait([self._task], timeout=grace))[0]:
            self.signal_worker(signal.SIGKILL)
            grace = 1.0
        self._task.result()

    def signal_worker(self, signum: int) -> None:
        if self.workers[-1].exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.workers[-1].pid, signum)

    async def _spawn(self) -> asyncio.subprocess.Process:
        worker_id = f"local-{len(self.workers) + 1}"
        environment = {**LOOPBACK_ONLY, **self._environment}
        for name in ("no_proxy", "NO_PROXY"):  # the SDK's heartbeat would use a proxy
            known = environment.get(name) or environment.get(name.swapcase())
            environment[name] = f"{known},{HOST}" if known else HOST
        process = await asyncio.create_subprocess_exec(
            *self._command,
            env=environment | self._endpoint.worker_variables(worker_id),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            # A new session identifies all its descendants, and keeps Ctrl-C from reaching the
            # engine.
            start_new_session=True,
            preexec_fn=_end_with_parent(),
        )
        self.workers.append(WorkerProcess(worker_id, process.pid))
        logger.info("started worker %s (pid %d)", worker_id, process.pid)
        return process

    async def _supervise(self, process: asyncio.subprocess.Process) -> None:
        queue = self._endpoint.queue
        delay = 0.0
        while True:
            worker = self.workers[-1]
            worker.exit_code = await process.wait()
            worker.exited_at = time.monotonic()
            logger.info("worker %s exited with code %d", worker.id, worker.exit_code)
            worker.orphans = await _clear_session(worker.pid)
            asked_for_jobs = worker.id in queue.workers
            queue.worker_left(worker.id)
            worker.gone.set()
            # A worker that exits before it asks for a job is restarted after a growing delay.
            delay = 0.0 if asked_for_jobs else min(2 * delay or 1.0, _LONGEST_RESTART_DELAY)
            await queue.changes.wait_until(lambda: not self._restart, delay)
            await queue.changes.wait_until(lambda: queue.waiting or not self._restart, None)
            if not self._restart:
                return
            process = await self._spawn()


def _end_with_parent() -> Callable[[], object] | None:
    """Returns a `preexec_fn` that makes Linux stop the worker if this process is killed."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


async def _clear_session(session_id: int) -> list[str]:
    """Waits briefly for the session's processes to end. Kills the rest, and returns their names."""
    deadline = time.monotonic() + _ORPHAN_GRACE_SECONDS
    killed: dict[int, str] = {}
    while members := _session_members(session_id):
        if time.monotonic() > deadline:
            for process in members:
                with contextlib.suppress(psutil.Error):
                    killed[process.pid] = process.name()
                    process.kill()
        await asyncio.sleep(0.05)
    if killed:
        logger.warning("killed processes that the worker left behind: %s", killed)
    return list(killed.values())


def _session_members(session_id: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == session_id:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
    return members
