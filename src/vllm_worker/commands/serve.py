"""`vllm-worker serve`: a real worker behind a local stand-in for RunPod's API."""

import argparse
import asyncio
import logging
import os
import signal
import sys
from pathlib import Path

import vllm_worker
from vllm_worker.endpoint import LocalEndpoint, Supervisor
from vllm_worker.settings import DEFAULT_LOCAL_MODEL

logger = logging.getLogger(__name__)

_CAN_NAME_A_MODEL = ("MODEL_NAME", "VLLM_CONFIG_FILE", "VLLM_EXTRA_ARGS")
_DRAIN_SECONDS = 30.0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker serve",
        description="Run a worker behind a local stand-in for RunPod's API. For development "
        "only: it listens on loopback, checks no key and keeps jobs in memory.",
    )
    parser.add_argument("--port", type=_port, default=8000, help="default 8000; 0 picks a free one")
    asyncio.run(_serve(parser.parse_args(argv).port))
    return 0


def worker_command() -> list[str]:
    """The handler.py of the checkout that this package runs from, or its equivalent."""
    source = Path(vllm_worker.__file__).resolve().parents[1]
    handler = source.parent / "handler.py"
    if source.name == "src" and handler.is_file():
        return [sys.executable, str(handler)]
    return [sys.executable, "-m", "vllm_worker", "run"]


async def _serve(port: int) -> None:
    environment = dict(os.environ)
    # The worker believes it is on the platform, where it would insist on a model.
    if not any(environment.get(name) for name in _CAN_NAME_A_MODEL):
        logger.info("MODEL_NAME is not set, so the worker serves %s", DEFAULT_LOCAL_MODEL)
        environment["MODEL_NAME"] = DEFAULT_LOCAL_MODEL

    endpoint = LocalEndpoint()
    supervisor = Supervisor(endpoint, worker_command(), environment)
    stopping = asyncio.Event()

    def on_signal() -> None:
        if stopping.is_set():
            supervisor.signal_worker(signal.SIGKILL)
        stopping.set()

    await endpoint.start(port)
    try:
        logger.info("local endpoint (development only) at %s", endpoint.url)
        logger.info("OpenAI base URL: %s/openai/v1", endpoint.url)
        await supervisor.start()
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(signum, on_signal)
        await stopping.wait()
        logger.info("finishing running jobs; press Ctrl-C again to stop now")
        await supervisor.stop(_DRAIN_SECONDS)
    finally:
        await endpoint.close()


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port number from 0 to 65535")
    return int(text)
