"""`vllm-worker run`, and the `main` that release 0.1.0's handler.py calls."""

import sys
from collections.abc import Mapping
from typing import Any

from vllm_worker import api
from vllm_worker.errors import WorkerError
from vllm_worker.modes.launch import launch, parser_for
from vllm_worker.serving.handler_file import find_handler_file, run_handler_file, unusable
from vllm_worker.serving.program import Program
from vllm_worker.system import environment, fork_safety

HANDLER_HELP = "the Python file with your handler (default: HANDLER_FILE, or the stock handler)"
_is_running_a_file = False


def main(argv: list[str] | None = None) -> int:
    global _is_running_a_file
    if fork_safety.is_being_spawned():
        return 0
    if argv is None or _is_running_a_file:  # called by a handler's file
        launch(_program_in(vars(sys.modules["__main__"])), sys.argv[1:] if argv is None else argv)
    parser = parser_for("vllm-worker run")
    parser.add_argument("--handler", metavar="FILE", help=HANDLER_HELP)
    args, arguments = parser.parse_known_args(argv)
    if args.test_input is not None:
        arguments.append(f"--test_input={args.test_input}")
    names: Mapping[str, Any] = {}
    try:
        if file := find_handler_file(args.handler, environment.read()):
            _is_running_a_file = True
            if not callable((names := run_handler_file(file, arguments)).get("handler")):
                raise unusable(file, "starts no worker and defines no function named handler")
    except WorkerError as error:
        launch(Program(handler=api.handler, is_stock=True, fault=error), arguments)
    launch(_program_in(names), arguments)


def _program_in(names: Mapping[str, Any]) -> Program:
    handler = names["handler"] if callable(names.get("handler")) else api.handler
    on_start = names["on_start"] if callable(names.get("on_start")) else None
    return Program(handler=handler, is_stock=handler is api.handler, on_start=on_start)
