"""Parses vLLM's command line with vLLM's own parser. Importing this loads vLLM."""

import contextlib
import importlib
import io
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from vllm.entrypoints.launchers.launcher import validate_api_server_args
from vllm.logger import configure_logging_from_args
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError

try:
    cli_args = importlib.import_module("vllm.entrypoints.common.cli_args")
except ModuleNotFoundError:  # its place before 0.35
    cli_args = importlib.import_module("vllm.entrypoints.launchers.cli_args")


def new_parser() -> ArgumentParser:
    parser: ArgumentParser = cli_args.make_arg_parser(FlexibleArgumentParser())
    return parser


def parse_arguments(argv: Sequence[str]) -> Namespace:
    complaint = io.StringIO()
    parser = new_parser()
    try:
        with contextlib.redirect_stderr(complaint):
            args = parser.parse_args(list(argv))
    except SystemExit:
        raise WorkerError(
            Code.INVALID_SETTINGS,
            f"vLLM refused a flag: {complaint.getvalue().rpartition('error: ')[2]}",
            "Correct the variable of that name, in upper case.",
            Blame.DEPLOYMENT,
        ) from None
    configure_logging_from_args(args)
    cli_args.validate_parsed_serve_args(args)
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    validate_api_server_args(args)
    return args
