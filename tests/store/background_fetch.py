"""Runs `vllm-worker fetch` in a process of its own, which a test can stop or kill.

The processes are forked from one server that has done the imports, which saves a second each.
"""

import multiprocessing
import os
import sys
from unittest import mock

from vllm_worker.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "vllm_worker.commands.fetch",
        "vllm_worker.startup.models.model_files",
        "vllm_worker.store.download.hub",
    ]
)


def _fetch(environment, log, constants):
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    for name, value in constants.items():
        mock.patch(name, value).start()
    sys.exit(main(["fetch"]))


def start_fetch(machine, log, constants=None):
    """`constants` has dotted names of the package, and the values that the process gets."""
    log.touch()
    process = _CONTEXT.Process(
        target=_fetch, args=(machine.environment(), log, constants or {}), daemon=True
    )
    process.start()
    return process


def exit_status(process):
    process.join(60)
    return process.exitcode
