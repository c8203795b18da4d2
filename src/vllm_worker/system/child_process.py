"""Runs side work in a child process. vLLM forks, and a thread would make that unsafe.

`Child` runs a function with this process's imports. `run_module` is for work that must not have
them: it needs other variables while it imports, or this process is in no state to be forked.
"""

import logging
import multiprocessing
import subprocess
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system import fork_safety
from vllm_worker.system.logs import configure_logging
from vllm_worker.system.processes import die_with_parent

logger = logging.getLogger(__name__)

T = TypeVar("T")
Report = Callable[[T], None]


class Child(Generic[T]):
    """A process that runs `work(report)`. Each value that it reports is one `receive` here.

    It is forked where that is safe and spawned otherwise, so `work` must be picklable.
    """

    def __init__(self, task: str, work: Callable[[Report[T]], None]) -> None:
        """`task` completes the sentence "The process that ..." in error messages."""
        self._task = task
        self._reports, writer = multiprocessing.Pipe(duplex=False)
        spawn, fork = multiprocessing.get_context("spawn"), multiprocessing.get_context("fork")
        new_process = spawn.Process if fork_safety.hazard() else fork.Process
        self._process = new_process(target=_run, args=(task, work, writer))
        self._process.start()
        writer.close()

    @property
    def pid(self) -> int:
        assert self._process.pid
        return self._process.pid

    def has_news(self) -> bool:
        return self._reports.poll()

    def receive(self) -> T:
        """Waits for the child's next report. Raises WorkerError if the child failed or died."""
        try:
            report: T | WorkerError = self._reports.recv()
        except EOFError:
            self._process.join()
            raise _failure(self._task, f"exited with status {self._process.exitcode}") from None
        if isinstance(report, WorkerError):
            raise report
        return report

    def result(self) -> T:
        """For a child that reports once: waits for that report, and ends the child."""
        try:
            return self.receive()
        finally:
            self.stop()

    def stop(self) -> None:
        self._process.kill()
        # A read from a stuck volume cannot be interrupted, and must not hold up the worker.
        self._process.join(0.5)
        self._reports.close()


def _run(task: str, work: Callable[[Report[T]], None], writer: Connection) -> None:
    configure_logging()
    die_with_parent()
    try:
        work(writer.send)
    except WorkerError as error:
        writer.send(error)
    except Exception as error:
        logger.exception("The process that %s failed", task)
        writer.send(_failure(task, f"failed with {type(error).__name__}"))


def _failure(task: str, what: str) -> WorkerError:
    hint = "The worker's log has the details; another host may start."
    return WorkerError(Code.HOST_FAULT, f"The process that {task} {what}.", hint, Blame.HOST)


class ModuleFailed(Exception):
    """Its text is the last line that the module wrote to stderr, which names its exception."""


class ModuleInterrupted(ModuleFailed):
    """The module ran out of time or was killed. Its text completes the sentence "It ..."."""


def run_module(
    name: str,
    request: bytes = b"",
    *,
    variables: Mapping[str, str] | None = None,
    timeout: float | None = None,
    shares_log: bool = False,
) -> bytes:
    """Runs `python -m name` with `request` on its stdin, and returns its stdout.

    `variables` is its whole environment. With `shares_log`, it writes to our stdout and stderr.
    """
    # With -P, a file in the working folder cannot take the place of a module.
    command = [sys.executable, "-P", "-m", name]
    try:
        child = subprocess.run(
            command,
            input=request,
            env=variables,
            capture_output=not shares_log,
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ModuleInterrupted(f"took over {timeout:g} s") from None
    if child.returncode < 0:
        raise ModuleInterrupted(f"was ended by signal {-child.returncode}")
    if child.returncode:
        complaint = (child.stderr or b"").decode(errors="replace")
        raise ModuleFailed(complaint.strip().rpartition("\n")[2])
    return child.stdout or b""
