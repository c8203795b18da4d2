"""Side work in a forked process. Threads would do, but vLLM forks, and threads make that unsafe."""

import logging
import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from vllm_worker.errors import Blame, WorkerError

logger = logging.getLogger(__name__)

Report = Callable[[Any], None]


class Child:
    def __init__(self, task: str, work: Callable[[Report], None]) -> None:
        """`task` completes the sentence "The process that ..."."""
        context = multiprocessing.get_context("fork")
        self._task = task
        self._reports, writer = context.Pipe(duplex=False)
        self._process = context.Process(target=self._run, args=(work, writer))
        self._process.start()
        writer.close()

    @property
    def pid(self) -> int:
        assert self._process.pid is not None
        return self._process.pid

    def receive(self) -> Any:
        """The child's next report, or its error."""
        try:
            report = self._reports.recv()
        except EOFError:
            self._process.join()
            raise self._failure(f"exited with status {self._process.exitcode}") from None
        if isinstance(report, WorkerError):
            raise report
        return report

    def stop(self) -> None:
        self._process.kill()
        # A read from a stuck volume cannot be interrupted, and must not hold up the worker.
        self._process.join(0.5)
        self._reports.close()

    def _run(self, work: Callable[[Report], None], writer: Connection) -> None:
        try:
            work(writer.send)
        except WorkerError as error:
            writer.send(error)
        except Exception as error:
            logger.exception("The process that %s failed", self._task)
            writer.send(self._failure(f"failed with {type(error).__name__}"))

    def _failure(self, what: str) -> WorkerError:
        hint = "The worker's log has the details; another host may start."
        return WorkerError("host_fault", f"The process that {self._task} {what}.", hint, Blame.HOST)
