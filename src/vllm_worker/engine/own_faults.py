"""Tells a bug of ours, inside vLLM's app, from a request that vLLM cannot read."""

import traceback
from pathlib import Path

from vllm_worker.errors import WorkerError
from vllm_worker.privacy.tracebacks import is_from_a_raise

_PACKAGE = f"{Path(__file__).parents[1]}/"
# What input that is too deep, or is no Unicode, raises wherever it is first touched.
_OF_THE_INPUT = (WorkerError, RecursionError, UnicodeError)
_REFUSING_PACKAGES = ("vllm", "pydantic", "pydantic_core", "jinja2", "fastapi", "starlette")


def our_bug_behind(error: BaseException | None) -> BaseException | None:
    """vLLM wraps some exceptions in its own, so their causes count too."""
    while error is not None and not _began_in_our_code(error):
        error = error.__cause__
    return None if error is None or _is_a_refusal(error) else error


def _began_in_our_code(error: BaseException) -> bool:
    """Python's own library works for whoever called it."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    packaged = [file for file in files if file.startswith(_PACKAGE) or "-packages/" in file]
    return bool(packaged) and packaged[-1].startswith(_PACKAGE)


def _is_a_refusal(error: BaseException) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
    if isinstance(error, _OF_THE_INPUT) or packages.intersection(_REFUSING_PACKAGES):
        return True
    # vLLM's convention, which the code that we put in its place follows.
    *_, (last, _) = traceback.walk_tb(error.__traceback__)
    is_ours = last.f_code.co_filename.startswith(_PACKAGE)
    return type(error) is ValueError and is_ours and is_from_a_raise(error)
