"""Has another process compile kernels into Triton's cache, one at a time.

A thread would hold Python's lock while it compiles, and so slow every step of the engine.
"""

import contextlib
import logging
import select
import subprocess
import sys
from collections.abc import Sequence

from vllm_worker.engine.kernels import compiler
from vllm_worker.system import environment

logger = logging.getLogger(__name__)


class SideCompiler:
    """If it fails, Triton finds no kernel in its cache, and compiles that as it always would."""

    def __init__(self, command: Sequence[str] = (sys.executable, "-m", compiler.__name__)) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._is_busy = False

    def begin(self, specialization: str) -> None:
        with contextlib.suppress(OSError):
            if self._process is None or self._process.poll() is not None:
                self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    bufsize=0,
                    env={**environment.read(), **compiler.WITHOUT_GPU},
                )
            assert self._process.stdin
            self._is_busy = True
            self._process.stdin.write(f"{specialization}\n".encode())

    def has_ended(self, *, waits: bool = False) -> bool:
        if self._is_busy:
            assert self._process
            assert self._process.stdout
            if not waits and not select.select([self._process.stdout], [], [], 0)[0]:
                return False
            if self._process.stdout.readline() != compiler.DONE:
                status = self._process.wait()
                logger.warning("the process that compiles kernels ended with status %d", status)
            self._is_busy = False
        return True
