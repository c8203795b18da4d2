"""Runs one of the worker's modes as the whole life of this process."""

import logging
from collections.abc import Coroutine
from typing import Any, NoReturn

import uvloop

from vllm_worker.logs import configure_logging
from vllm_worker.processes import exit_now, tie_forks_to_parent

logger = logging.getLogger(__name__)


def run_and_exit(mode: Coroutine[Any, Any, int]) -> NoReturn:
    configure_logging()
    tie_forks_to_parent()
    status = 1
    try:
        status = uvloop.new_event_loop().run_until_complete(mode)
    except Exception:
        logger.exception("the worker failed unexpectedly")
    finally:
        exit_now(status)
