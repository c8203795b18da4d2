"""Describes an exception for the log without any text that came from a job.

An exception's message may quote a prompt. Only the words that also appear as string literals in the
traceback's code are kept, because those cannot have come from a job.
"""

import dis
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, TracebackType

from vllm_worker.system import environment

# Set for a run on the owner's own machine, where the only caller is the owner.
LOCAL_RUN = "_WORKER_LOCAL_RUN"
# Set where the owner has asked for prompts in the log.
LOGS_REQUESTS = "_WORKER_LOGS_REQUESTS"

WITHHELD = "<...>"
_LONGEST = 2000
_MOST_CAUSES = 5
_PLACEHOLDER = re.compile(r"%[-#0 +.\d]*[a-z]|\{[^{}]*\}")
# These messages come from GPU drivers and memory allocators, which never see a job's text.
_DRIVER_MESSAGE = re.compile(
    r"CUDA (\w+ )?error|CUDA out of memory|NCCL error|Triton Error|\[enforce"
)
_TENSOR_CODE = re.compile(r"/(torch|triton|vllm/(model_executor|v1/(attention|sample|worker)))/")
# When Python itself raises these, they hold only names from the code.
_PROGRAMMING_ERRORS = (AttributeError, NameError, ImportError, IndexError, ZeroDivisionError)


def is_local_run() -> bool:
    return bool(environment.shared(LOCAL_RUN))


def may_log_jobs() -> bool:
    return is_local_run() or bool(environment.shared(LOGS_REQUESTS))


def safe_traceback(error: BaseException) -> str:
    """Formats the exception and its causes. Their messages pass through `safe_text`."""
    if may_log_jobs():
        return "".join(traceback.format_exception(error)).rstrip()
    chain: list[str] = []
    cause: BaseException | None = error
    while cause is not None and len(chain) < _MOST_CAUSES:
        frames = "".join(traceback.format_tb(cause.__traceback__))
        last_line = f"{type(cause).__name__}: {safe_text(cause)}"
        chain.append(f"Traceback (most recent call last):\n{frames}{last_line}")
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return "\nThat led to:\n".join(reversed(chain))


def safe_text(error: BaseException) -> str:
    """Returns the exception's message, with <...> for each part that could come from a job."""
    text = str(error)[:_LONGEST]
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        return os.strerror(error.errno)
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_in_kernel = bool(codes and _TENSOR_CODE.search(codes[-1].co_filename))
    is_runtime = isinstance(error, RuntimeError)
    if is_runtime and _DRIVER_MESSAGE.match(text):
        return text
    names_only_code = isinstance(error, _PROGRAMMING_ERRORS) or (is_runtime and is_in_kernel)
    if names_only_code and not is_from_a_raise(error):
        return text
    return words_from(codes, text)


def is_from_a_raise(error: BaseException) -> bool:
    """Whether the exception came from a `raise` statement, and not from a failed operation."""
    last: TracebackType | None = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is None or last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def words_from(codes: Iterable[CodeType], text: str) -> str:
    """Keeps the parts of `text` that are string literals in `codes`, and hides the rest."""
    text = text[:_LONGEST]
    is_kept = [False] * len(text)
    for piece in {piece for code in set(codes) for piece in _literals(code) if piece in text}:
        for found in re.finditer(rf"(?<!\w){re.escape(piece)}(?!\w)", text):
            is_kept[found.start() : found.end()] = [True] * len(piece)
    marked = "".join(
        c if kept or c in " '" else "\0" for c, kept in zip(text, is_kept, strict=True)
    )
    return re.sub(r"\0([\0 ']*\0)?", WITHHELD, marked)


def _literals(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, str):
            pieces = (piece.strip() for piece in _PLACEHOLDER.split(constant))
            yield from (piece for piece in pieces if len(piece) > 1)
