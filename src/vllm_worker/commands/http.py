"""`vllm-worker http`."""

import argparse

from vllm_worker.codes import Code
from vllm_worker.commands.ports import port_number
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.modes.http import serve_http
from vllm_worker.modes.lifetime import run_and_exit
from vllm_worker.serving.handler_file import find_handler_file, holds_own_code
from vllm_worker.serving.program import Program
from vllm_worker.system import environment


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker http",
        description="Serve the model over HTTP, with RunPod's /ping. Set HOST, PORT, PORT_HEALTH "
        "and API_KEY in the environment, beside the worker's other variables.",
        epilog="example: MODEL_NAME=Qwen/Qwen3-0.6B vllm-worker http --port 8000",
    )
    parser.add_argument("--port", type=port_number, help="default: PORT, or 80")
    parser.add_argument(
        "--skip-handler",
        action="store_true",
        help="serve the bare model, though the handler's file holds code of your own",
    )
    arguments = parser.parse_args(argv)
    if arguments.port == 0:
        parser.error("--port must be from 1 to 65535")
    if arguments.port:
        environment.write({"PORT": str(arguments.port)})
    file, fault = find_handler_file(None, environment.read()), None
    if file and not arguments.skip_handler and holds_own_code(file):
        fault = WorkerError(
            Code.HANDLER_NOT_SERVED,
            f"{file} holds a handler of your own, and HTTP requests would not pass through it.",
            "Use a queue endpoint, or serve the bare model with `vllm-worker http --skip-handler`.",
            Blame.DEPLOYMENT,
        )
    run_and_exit(serve_http(Program(fault=fault)))
