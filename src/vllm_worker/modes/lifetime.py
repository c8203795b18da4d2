"""Runs one of the worker's modes as the whole life of this process."""

import asyncio
import functools
import logging
import signal
from collections.abc import Coroutine
from typing import Any, NoReturn

import uvloop

from vllm_worker.runpod_queue import keep_outputs_out_of_the_log
from vllm_worker.system import fork_safety
from vllm_worker.system.logs import configure_logging
from vllm_worker.system.processes import exit_now, tie_forks_to_parent

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@functools.cache
def prepare_process() -> None:
    """Once the user's file has run, and before anything of ours has made a thread or a child."""
    configure_logging()
    keep_outputs_out_of_the_log()
    if fork_safety.has_other_threads():
        fork_safety.note_hazard("the handler's file has started threads")
    fork_safety.keep_main_from_spawned_children()
    tie_forks_to_parent()


def run_and_exit(mode: Coroutine[Any, Any, int]) -> NoReturn:
    prepare_process()
    status = 1
    try:
        status = uvloop.new_event_loop().run_until_complete(mode)
    except Exception:
        logger.exception("the worker failed unexpectedly")
    finally:
        exit_now(status)


def exit_on_stop_signal(status: int) -> None:
    """Until there is a job to finish, nothing is worth waiting for."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: exit_now(status))


def finish_on_stop_signal(stop: asyncio.Event) -> None:
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
