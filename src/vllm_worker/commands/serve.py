"""`vllm-worker serve`: a real worker behind a local stand-in for RunPod's API."""

import argparse
import asyncio
import logging
import signal
import sys

from vllm_worker.commands.ports import port_number
from vllm_worker.commands.run import HANDLER_HELP
from vllm_worker.emulator import LocalEndpoint, Supervisor
from vllm_worker.privacy.tracebacks import LOCAL_RUN
from vllm_worker.settings import DEFAULT_LOCAL_MODEL
from vllm_worker.system import environment
from vllm_worker.vllm_facts.facts import load_facts

logger = logging.getLogger(__name__)

_CAN_NAME_A_MODEL = ("MODEL_NAME", "VLLM_CONFIG_FILE", "VLLM_EXTRA_ARGS")
_DRAIN_SECONDS = 30.0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker serve",
        description="Run a worker behind a local stand-in for RunPod's API. For development "
        "only: it listens on loopback, checks no key and keeps jobs in memory.",
        epilog="example: MODEL_NAME=Qwen/Qwen3-0.6B vllm-worker serve --port 8000",
    )
    parser.add_argument(
        "--port", type=port_number, default=8000, help="default 8000; 0 picks a free one"
    )
    parser.add_argument("--handler", metavar="FILE", help=HANDLER_HELP)
    arguments = parser.parse_args(argv)
    load_facts()  # without vLLM, say so now and not to each job
    command = [sys.executable, "-m", "vllm_worker", "run"]
    command += [f"--handler={arguments.handler}"] if arguments.handler else []
    asyncio.run(_serve(arguments.port, command))
    return 0


async def _serve(port: int, command: list[str]) -> None:
    variables = environment.read() | {LOCAL_RUN: "1"}
    # The worker believes it is on the platform, where it would insist on a model.
    if not any(variables.get(name) for name in _CAN_NAME_A_MODEL):
        logger.info("MODEL_NAME is not set, so the worker serves %s", DEFAULT_LOCAL_MODEL)
        variables["MODEL_NAME"] = DEFAULT_LOCAL_MODEL

    endpoint = LocalEndpoint()
    supervisor = Supervisor(endpoint, command, variables)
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
