"""`vllm_worker.start`: picks the mode that the command line and the environment call for."""

import argparse
import contextlib
import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from vllm_worker import api, runpod_queue
from vllm_worker.errors import WorkerError
from vllm_worker.modes.lifetime import run_and_exit
from vllm_worker.modes.local import DEFAULT_FILE, run_locally
from vllm_worker.modes.queue import work_queue
from vllm_worker.modes.sdk_loop import refuse_jobs_on_sdk_loop, run_on_sdk_loop
from vllm_worker.serving.program import Handler, Program
from vllm_worker.settings import flags_despite_faults
from vllm_worker.startup.cluster import Cluster
from vllm_worker.system import environment, fork_safety
from vllm_worker.system.logs import configure_logging
from vllm_worker.vllm_facts.facts import load_facts

logger = logging.getLogger(__name__)

_EPILOG = """example:
  MODEL_NAME=Qwen/Qwen3-0.6B %(prog)s --test_input '{"input": {"prompt": "Hello"}}'

The runpod SDK's --rp_* flags run the handler on the SDK's own loop."""


def start(
    handler: Callable[[Any], object] = api.handler,
    *,
    on_start: Callable[[], object] | None = None,
    refresh_worker: bool = False,
    status_routes: bool = True,
) -> None:
    """Starts the engine and runs `handler` for each job. It ends the process and never returns.

    `on_start` runs beside the engine's start, and ends before the first job. With
    `refresh_worker`, RunPod replaces the worker after each job. With `status_routes`, the worker
    itself answers /worker/status and /v1/models, and `handler` does not get those jobs.
    """
    if not callable(handler) or not (on_start is None or callable(on_start)):
        raise TypeError("Give the functions themselves: start(handler, on_start=function).")
    if not fork_safety.is_being_spawned():
        program = program_of(handler, on_start)
        launch(
            replace(program, refresh_worker=refresh_worker, status_routes=status_routes),
            sys.argv[1:],
        )


def program_of(handler: Handler, on_start: Callable[[], object] | None) -> Program:
    return Program(handler=None if handler is api.handler else handler, on_start=on_start)


def parser_for(prog: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        description="On RunPod, take jobs from the queue. Elsewhere, run one job and exit.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--test_input",
        nargs="?",
        const=DEFAULT_FILE,
        metavar="JOB",
        help=f"a job in JSON, or a file that holds one (default: {DEFAULT_FILE})",
    )
    return parser


def launch(program: Program, argv: list[str]) -> NoReturn:
    parser = parser_for()
    args, others = parser.parse_known_args(argv)
    if others and (args.test_input is not None or not others[0].startswith("--rp_")):
        parser.error(f"unrecognized arguments: {' '.join(others)}")

    configure_logging()
    if program.handler is not None:
        logger.info("handler: %s", getattr(program.handler, "__qualname__", "an object"))
    if args.test_input is not None:
        run_and_exit(run_locally(program, args.test_input or DEFAULT_FILE))
    if others:
        sys.argv[1:] = others
        run_on_sdk_loop(program)
    if environment.shared("RUNPOD_WEBHOOK_GET_JOB") is None:
        # A node that only follows the head needs no queue.
        run_and_exit(run_locally(program, DEFAULT_FILE) if _is_head() else work_queue(program))
    sdk_fault = runpod_queue.sdk_version_fault()
    if sdk_fault and _is_head():
        refuse_jobs_on_sdk_loop(sdk_fault)
    run_and_exit(work_queue(program))


def _is_head() -> bool:
    with contextlib.suppress(WorkerError):  # the start will report it
        return Cluster(flags_despite_faults(environment.read(), load_facts())).is_head
    return True
