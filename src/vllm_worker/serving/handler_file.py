"""Finds and runs the Python file that holds the owner's handler."""

import ast
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.serving.user_code import failed_at_start
from vllm_worker.system.variable_text import clean, usable_variables

VARIABLE = "HANDLER_FILE"
_HINT = f"Set --handler or {VARIABLE} to a Python file that calls vllm_worker.start(handler)."


def find_handler_file(named: str | None, variables: Mapping[str, str]) -> Path | None:
    """The file that --handler names, or else HANDLER_FILE, or else the checkout's handler.py."""
    chosen = named or clean(usable_variables(variables).get(VARIABLE, ""))
    if chosen:
        return Path(chosen).expanduser().absolute()
    source = Path(__file__).resolve().parents[2]
    own = source.parent / "handler.py"
    return own if source.name == "src" and own.is_file() else None


def unusable(file: Path, problem: str) -> WorkerError:
    return WorkerError(Code.HANDLER_FAILED, f"{file} {problem}.", _HINT, Blame.DEPLOYMENT)


def run_handler_file(file: Path, arguments: list[str]) -> dict[str, object]:
    """Runs it as `python FILE` would. Returns its globals, unless it starts the worker itself."""
    if not file.is_file():
        raise unusable(file, "is not a file")
    sys.argv[:] = [str(file), *arguments]
    sys.path.insert(0, str(file.resolve().parent))
    try:
        return runpy.run_path(str(file), run_name="__main__")
    except Exception as error:
        raise failed_at_start(file.name, error) from None


def holds_own_code(file: Path) -> bool:
    """Whether the file may hold a user's handler: it defines or imports something of its own."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return True
    imported = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    imported += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
    return any(isinstance(node, definitions) for node in nodes) or any(
        name.partition(".")[0] != "vllm_worker" for name in imported
    )
