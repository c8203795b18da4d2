"""Sets this process up for one of the worker's modes, handles stop signals, and exits."""

import asyncio
import functools
import logging
import signal
from collections.abc import Coroutine
from typing import NoReturn

import uvloop

from vllm_worker.runpod_queue import keep_outputs_out_of_the_log
from vllm_worker.serving import tracing
from vllm_worker.system import fork_safety
from vllm_worker.system.logs import configure_logging
from vllm_worker.system.processes import exit_now, tie_forks_to_parent

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@functools.cache
def prepare_process() -> None:
    """Call it after the user's file has run, and before we start any thread or child process."""
    configure_logging()
    keep_outputs_out_of_the_log()
    if fork_safety.has_other_threads():
        fork_safety.note_hazard("the handler's file has started threads")
    fork_safety.keep_main_from_spawned_children()
    tie_forks_to_parent()


def run_and_exit(mode: Coroutine[object, None, int]) -> NoReturn:
    prepare_process()
    status = 1
    try:
        status = uvloop.new_event_loop().run_until_complete(mode)
    except Exception:
        logger.exception("the worker failed unexpectedly")
    finally:
        tracing.finish()
        exit_now(status)


def exit_on_stop_signal(status: int) -> None:
    """Exits at once on SIGTERM or SIGINT. For the start, when there is no job to finish."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: exit_now(status))


def finish_on_stop_signal(stop: asyncio.Event) -> None:
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
