"""HTTP mode, for load-balancing endpoints and Kubernetes: listens, starts the engine, serves."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.modes.http_app import HttpApp
from vllm_worker.modes.http_body import STALL_SECONDS
from vllm_worker.modes.http_lobby import STARTING, Lobby
from vllm_worker.modes.lifetime import exit_on_stop_signal, finish_on_stop_signal
from vllm_worker.serving.program import Program
from vllm_worker.serving.worker import Worker
from vllm_worker.settings import Settings, check_listener
from vllm_worker.startup.starter import Starter

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKS = 10
_SECONDS_TO_REPORT_LOSS = 5


async def serve_http(program: Program) -> int:
    """Returns the process's exit status."""
    exit_on_stop_signal(0)
    starter = Starter(program, serves_http=True)
    try:
        settings = starter.read_settings()
        if starter.is_head:
            check_listener(settings)
        listeners = _listen(settings) if starter.is_head else []
        worker = await _start(starter, settings, listeners)
    except WorkerError as error:
        logger.error("%s", error)
        return 1
    await _serve(worker, listeners)
    return int(worker.fault is not None)


def _listen(settings: Settings) -> list[socket.socket]:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    listeners = []
    for port in sorted({settings.port, settings.port_health or settings.port}):
        try:
            listeners.append(
                socket.create_server((settings.host, port), family=family, backlog=2048)
            )
        except OSError as error:
            raise WorkerError(
                Code.PORT_UNAVAILABLE,
                f"Cannot listen on {settings.host}:{port}: {error.strerror}.",
                "Set PORT (or PORT_HEALTH) to a free port, and HOST to an address of this machine.",
                Blame.DEPLOYMENT,
            ) from None
        with contextlib.suppress(OSError):  # the kernel then drops a client that stops reading
            milliseconds = STALL_SECONDS * 1000
            listeners[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        logger.info("listening on %s:%d", settings.host, port)
    return listeners


async def _start(starter: Starter, settings: Settings, listeners: list[socket.socket]) -> Worker:
    """A fault that a restart would not cure is shown to callers, and checked again for a while."""
    lobby = Lobby(listeners, STARTING, settings)
    remaining = settings.startup_fault_idle_timeout  # counted, so that a pause does not use it up
    while True:
        try:
            worker = await starter.ready(retries_host_faults=True)
            lobby.close()
            return worker
        except WorkerError as error:
            if starter.must_exit.is_set() or remaining <= 0:
                raise
            logger.error("%s", error)
            lobby.close()
            lobby = Lobby(listeners, error, settings)
        await asyncio.sleep(min(_SECONDS_BETWEEN_CHECKS, remaining))
        remaining -= _SECONDS_BETWEEN_CHECKS


async def _serve(worker: Worker, listeners: list[socket.socket]) -> None:
    import uvicorn

    class Server(uvicorn.Server):
        @contextlib.contextmanager
        def capture_signals(self) -> Iterator[None]:
            yield  # uvicorn would raise the signal again, and the exit status would not be 0

    stop = asyncio.Event()
    finish_on_stop_signal(stop)
    app = HttpApp(worker)
    config = uvicorn.Config(app, lifespan="off", ws="none", access_log=False, log_level="warning")
    server = Server(config)
    serving = asyncio.create_task(server.serve(listeners))
    stopped, lost = asyncio.create_task(stop.wait()), asyncio.create_task(worker.lost.wait())
    await asyncio.wait([serving, stopped, lost], return_when=asyncio.FIRST_COMPLETED)
    server.should_exit = True
    drained = asyncio.create_task(app.drain())
    await asyncio.wait([serving, lost, drained], return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait([serving], timeout=_SECONDS_TO_REPORT_LOSS)
