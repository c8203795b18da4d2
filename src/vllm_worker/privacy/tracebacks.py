"""Describes an exception for the log, without the text that a job may have put into it.

The words that are known to be safe are those that stand in the source of the code that raised it.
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
# Drivers and allocators word these, and see no text.
_OF_THE_MACHINE = re.compile(
    r"CUDA (\w+ )?error|CUDA out of memory|NCCL error|Triton Error|\[enforce"
)
_ON_TENSORS = re.compile(r"/(torch|triton|vllm/(model_executor|v1/(attention|sample|worker)))/")
# When Python itself raises these, they hold only names from the code.
_OF_THE_CODE = (AttributeError, NameError, ImportError, IndexError, ZeroDivisionError)


def is_local_run() -> bool:
    return bool(environment.shared(LOCAL_RUN))


def may_log_jobs() -> bool:
    return is_local_run() or bool(environment.shared(LOGS_REQUESTS))


def safe_traceback(error: BaseException) -> str:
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
    text = str(error)[:_LONGEST]
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        return os.strerror(error.errno)
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_in_kernel = bool(codes and _ON_TENSORS.search(codes[-1].co_filename))
    is_runtime = isinstance(error, RuntimeError)
    if is_runtime and _OF_THE_MACHINE.match(text):
        return text
    if (isinstance(error, _OF_THE_CODE) or (is_runtime and is_in_kernel)) and not is_from_a_raise(
        error
    ):
        return text
    return words_from(codes, text)


def is_from_a_raise(error: BaseException) -> bool:
    """Whether a `raise` statement began it, and not an operation that failed."""
    last: TracebackType | None = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is None or last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def words_from(codes: Iterable[CodeType], text: str) -> str:
    """Keeps the stretches of `text` that are literals of the code."""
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
