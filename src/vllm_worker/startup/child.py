"""Side work in a child process. Threads would do, but vLLM forks, and threads make that unsafe."""

import logging
import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system import fork_safety
from vllm_worker.system.logs import configure_logging
from vllm_worker.system.processes import die_with_parent

logger = logging.getLogger(__name__)

Report = Callable[[Any], None]


class Child:
    def __init__(self, task: str, work: Callable[[Report], None]) -> None:
        """`task` completes the sentence "The process that ...". `work` must be picklable."""
        context: Any = multiprocessing.get_context("spawn" if fork_safety.hazard() else "fork")
        self._task = task
        self._reports, writer = context.Pipe(duplex=False)
        self._process = context.Process(target=_run, args=(task, work, writer))
        self._process.start()
        writer.close()

    @property
    def pid(self) -> int:
        return int(self._process.pid)

    def has_news(self) -> bool:
        return bool(self._reports.poll())

    def receive(self) -> Any:
        """The child's next report, or its error."""
        try:
            report = self._reports.recv()
        except EOFError:
            self._process.join()
            raise _failure(self._task, f"exited with status {self._process.exitcode}") from None
        if isinstance(report, WorkerError):
            raise report
        return report

    def stop(self) -> None:
        self._process.kill()
        # A read from a stuck volume cannot be interrupted, and must not hold up the worker.
        self._process.join(0.5)
        self._reports.close()


def _run(task: str, work: Callable[[Report], None], writer: Connection) -> None:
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
