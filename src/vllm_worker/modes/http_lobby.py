"""Answers HTTP while the worker cannot: during its start, and when it cannot start.

It is a process of its own, because imports and vLLM's start block the worker's event loop.
"""

import contextlib
import functools
import json
import os
import select
import signal
import socket
import threading
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.modes.http_access import for_anyone, refusal_of
from vllm_worker.settings import Settings
from vllm_worker.system.child_process import Child, Report

STARTING = WorkerError(
    Code.STARTING, "The model is still loading.", "Try again when /ping answers 200.", Blame.HOST
)
_MAX_DRAINED_BYTES = 2**25


def error_body(error: WorkerError) -> bytes:
    return json.dumps({"error": error.to_dict()}).encode()


class Lobby:
    def __init__(
        self, listeners: Sequence[socket.socket], error: WorkerError, settings: Settings
    ) -> None:
        self._child = Child("answers HTTP", functools.partial(_serve, listeners, error, settings))
        self._child.receive()

    def close(self) -> None:
        """Waits for the requests that it has accepted. Later ones queue for the next server."""
        os.kill(self._child.pid, signal.SIGUSR1)
        self._child.receive()
        self._child.stop()


def _serve(
    listeners: Sequence[socket.socket], error: WorkerError, settings: Settings, report: Report[None]
) -> None:
    class Answer(BaseHTTPRequestHandler):
        timeout = 1

        def answer(self) -> None:
            # Closing on an unread body resets the connection before the client reads the reply.
            length = self.headers.get("Content-Length", "")
            left = min(int(length[:12]), _MAX_DRAINED_BYTES) if length.isdecimal() else 0
            while left and (part := self.rfile.read(min(left, 2**16))):
                left -= len(part)
            is_ping = self.path.partition("?")[0] in ("/ping", settings.health_check_path)
            waiting = is_ping and error.code == STARTING.code
            headers = {name.lower(): value for name, value in self.headers.items()}
            is_private = error.code != STARTING.code and refusal_of(headers, settings)
            body = b"" if waiting else error_body(for_anyone(error) if is_private else error)
            self.send_response(HTTPStatus.NO_CONTENT if waiting else HTTPStatus.SERVICE_UNAVAILABLE)
            if body:
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = answer

        def log_message(self, format: str, *args: object) -> None:
            pass

    def answer(connection: socket.socket, address: object) -> None:
        with connection, contextlib.suppress(OSError):
            Answer(connection, address, None)  # type: ignore[arg-type]

    closing, close = socket.socketpair()
    signal.signal(signal.SIGUSR1, lambda *_: close.send(b"."))
    report(None)
    while True:
        ready = select.select([closing, *listeners], [], [])[0]
        if closing in ready:
            break
        for listener in ready:
            with contextlib.suppress(OSError):
                threading.Thread(target=answer, args=listener.accept()).start()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join(Answer.timeout)
    report(None)
