"""`vllm-worker run`: runs the handler's file as `python handler.py` would."""

from vllm_worker.errors import WorkerError
from vllm_worker.modes.launch import launch, parser_for, program_of
from vllm_worker.serving.handler_file import find_handler_file, run_handler_file, unusable
from vllm_worker.serving.program import Program
from vllm_worker.system import environment

HANDLER_HELP = "the Python file with your handler (default: HANDLER_FILE, or the stock handler)"


def main(argv: list[str]) -> int:
    parser = parser_for("vllm-worker run")
    parser.add_argument("--handler", metavar="FILE", help=HANDLER_HELP)
    args, arguments = parser.parse_known_args(argv)
    if args.test_input is not None:
        arguments.append(f"--test_input={args.test_input}")
    try:
        program = _load_program(args.handler, arguments)
    except WorkerError as error:
        program = Program(fault=error)
    launch(program, arguments)


def _load_program(named_file: str | None, arguments: list[str]) -> Program:
    """Does not return if the file calls `vllm_worker.start` itself."""
    file = find_handler_file(named_file, environment.read())
    if file is None:
        return Program()
    names = run_handler_file(file, arguments)
    handler, on_start = names.get("handler"), names.get("on_start")
    if not callable(handler):
        raise unusable(file, "starts no worker and defines no function named handler")
    return program_of(handler, on_start if callable(on_start) else None)
