"""A process that renders the templates of adapters.

Jinja's sandbox keeps a template from running code, but not from taking all time or memory, and an
adapter may be one customer's file on a worker that serves many.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_worker import environment


class Overrun(Exception):
    def __init__(self, given_bytes: int) -> None:
        super().__init__("it takes too much time or memory")
        self.given_bytes = given_bytes


class Sandbox:
    def __init__(self, seconds: float = 5) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def render(self, template: str, variables: Mapping[str, Any] | None) -> str:
        """Raises Overrun, or ValueError with the template's error. None only compiles it."""
        request = json.dumps([template, variables], default=str).encode() + b"\n"
        with self._lock:
            child, line = self._running_child(), b""
            assert child.stdin
            assert child.stdout
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(request)
                child.stdin.flush()
                line = child.stdout.readline()
            if not line.endswith(b"\n"):
                self.close()
                raise Overrun(len(request) - len(json.dumps(template)))
        outcome = json.loads(line)
        if "error" in outcome:
            raise ValueError(outcome["error"])
        return str(outcome["text"])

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
                [sys.executable, "-P", str(program), str(self._seconds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=kept | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        return self._child
