"""`python handler.py` and `vllm-worker run`."""

import argparse
import logging
import os
import sys

from vllm_worker import platform
from vllm_worker.boot.cluster import is_head
from vllm_worker.boot.local_run import DEFAULT_FILE, run_locally
from vllm_worker.boot.main import run_and_exit
from vllm_worker.boot.queue_mode import work_queue
from vllm_worker.boot.stock import handler
from vllm_worker.errors import WorkerError
from vllm_worker.facts import load_facts
from vllm_worker.logs import configure_logging
from vllm_worker.processes import exit_now
from vllm_worker.settings import load_settings

logger = logging.getLogger(__name__)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description="On RunPod, take jobs from the queue. Elsewhere, run one job and exit.",
        epilog="The runpod SDK's --rp_* flags run the handler on the SDK's own loop.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--test_input",
        nargs="?",
        const=DEFAULT_FILE,
        metavar="JOB",
        help=f"a job in JSON, or a file that holds one (default: {DEFAULT_FILE})",
    )
    args, others = parser.parse_known_args(argv)
    if others and (args.test_input is not None or not others[0].startswith("--rp_")):
        parser.error(f"unrecognized arguments: {' '.join(others)}")

    configure_logging()
    if args.test_input is not None:
        run_and_exit(run_locally(args.test_input or DEFAULT_FILE))
    if not others:
        # A node that only follows the head needs no queue.
        if "RUNPOD_WEBHOOK_GET_JOB" not in os.environ and is_head(os.environ):
            run_and_exit(run_locally(DEFAULT_FILE))
        if platform.sdk_is_tested() or not is_head(os.environ):
            run_and_exit(work_queue())
        logger.warning("this runpod version is untested, so its own job loop is used")
    sys.argv[1:] = others
    platform.start_stock(handler, _concurrency())
    exit_now(0)


def _concurrency() -> int:
    try:
        return load_settings(os.environ, load_facts()).max_concurrency
    except WorkerError:
        return 1  # each job will be answered with the fault
