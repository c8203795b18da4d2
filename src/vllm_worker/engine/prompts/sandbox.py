"""A process that renders the templates of adapters.

Jinja's sandbox keeps a template from running code, but not from taking all time or memory, and an
adapter may be one customer's file on a worker that serves many.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system import environment

_AFTER_AN_OVERRUN = 0.1  # of the time limit, and still many times what a sound template takes
_SMALL_CHAT_BYTES = 64_000


class Overrun(Exception):
    def __init__(self) -> None:
        super().__init__("it takes too much time or memory")


class Sandbox:
    def __init__(self, seconds: float = 5) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        # These get less time, since all adapters wait for this one process. They are not refused
        # outright, or one caller's chat could spoil an adapter for its other users.
        self._have_overrun: deque[int] = deque(maxlen=256)

    def render(self, template: str, variables: Mapping[str, Any] | None) -> str:
        """Raises Overrun, or ValueError with the template's error. None only compiles it."""
        is_suspect = hash(template) in self._have_overrun
        seconds = self._seconds * (_AFTER_AN_OVERRUN if is_suspect else 1)
        request = json.dumps([template, variables, seconds], default=str).encode() + b"\n"
        with self._lock:
            try:
                line = self._ask(request) or self._ask(request)
            except Overrun:
                if not is_suspect and len(request) - len(template) < _SMALL_CHAT_BYTES:
                    self._have_overrun.append(hash(template))
                raise
        if not line:
            message = "The process that renders the adapter's chat template was killed."
            raise WorkerError(Code.HOST_FAULT, message, "Send the job again.", Blame.HOST)
        outcome = json.loads(line)
        if "error" in outcome:
            raise ValueError(outcome["error"])
        return str(outcome["text"])

    def _ask(self, request: bytes) -> bytes:
        """Empty if the child was ended from outside, which says nothing of the template."""
        child, line = self._running_child(), b""
        assert child.stdin
        assert child.stdout
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(request)
            child.stdin.flush()
            line = child.stdout.readline()
        if line.endswith(b"\n"):
            return line
        status = child.wait()
        self.close()
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            return b""
        raise Overrun

    def close(self) -> None:
        if self._child:
            with contextlib.suppress(BrokenPipeError), self._child:
                self._child.kill()
        self._child = None

    def _running_child(self) -> "subprocess.Popen[bytes]":
        if self._child is None or self._child.poll() is not None:
            self.close()
            program = Path(__file__).with_name("sandbox_child.py")
            # It gets none of the worker's secrets, and ends when its input does.
            kept = {k: v for k, v in environment.read().items() if k in ("LD_LIBRARY_PATH", "TZ")}
            self._child = subprocess.Popen(
                [sys.executable, "-P", str(program)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=kept | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        return self._child
