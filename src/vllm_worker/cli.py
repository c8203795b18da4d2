"""The `vllm-worker` command. Each subcommand is imported only when it is run."""

import argparse
import importlib
import io
import sys

from vllm_worker import __version__
from vllm_worker.errors import WorkerError
from vllm_worker.system.logs import configure_logging

_COMMANDS = {
    "init": "write a folder with a handler, a Dockerfile and an endpoint's file",
    "plan": "show which GPUs a model needs, and what they cost",
    "deploy": "create or update a RunPod endpoint for a model",
    "check": "send an endpoint a few jobs, and judge its replies and its speed",
    "batch": "run a file of jobs on an endpoint, to the end",
    "list": "list your endpoints",
    "export": "print an endpoint as a file for deploy --file",
    "delete": "delete an endpoint",
    "run": "take jobs, or run one with --test_input: the same as `python handler.py`",
    "serve": "run a worker behind a local stand-in for RunPod's API",
    "http": "serve the model over HTTP, for load-balancing endpoints and Kubernetes",
    "doctor": "show where the model's files are and what is wrong with them",
    "fetch": "download a model to a volume or a folder",
    "install": "add vLLM to this environment, for run, serve and http",
}
_EXAMPLES = """examples:
  vllm-worker init chat && cd chat
  vllm-worker deploy --file endpoint.yaml
  vllm-worker check chat
  MODEL_NAME=Qwen/Qwen3-0.6B vllm-worker serve

A worker is set up by environment variables. MODEL_NAME picks the model, and each of
vLLM's flags works in upper case, as in MAX_MODEL_LEN=8192."""


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="vllm-worker",
        description="A serverless vLLM worker for RunPod.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    configure_logging()
    try:
        return int(importlib.import_module(f"vllm_worker.commands.{command}").main(argv[1:]))
    except WorkerError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
