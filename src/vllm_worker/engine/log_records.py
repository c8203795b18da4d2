"""Keeps secrets out of what vLLM and its libraries log, and jobs' text once there are jobs.

They quote a bad regex, a tool call that they cannot parse, and whole requests when the engine
dies. A record keeps its wording, its numbers and its frames.
"""

import contextlib
import logging
import numbers
import sys
import warnings
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from vllm_worker.engine.call import current_call
from vllm_worker.privacy.secrets import mask_secrets
from vllm_worker.privacy.tracebacks import WITHHELD, safe_text, safe_traceback, words_from

# These also log outside a request's own task. The loggers of the owner's handler are left alone.
_LIBRARIES = ("vllm", "transformers", "asyncio", "uvicorn")
# Throughput figures, in a line that is put together from pieces.
_FIGURES = ("vllm.v1.metrics.", "vllm.v1.spec_decode.metrics")


def withhold_jobs_text(record: logging.LogRecord, *, in_engine: bool) -> None:
    package = (record.name or "").partition(".")[0]
    is_ours = package == "vllm_worker"
    if not (is_ours or in_engine or package in _LIBRARIES or current_call.get()):
        return
    if not is_ours and not (record.name or "").startswith(_FIGURES):
        record.msg, record.args = _safe_message(record), ()
    if record.exc_info and (error := record.exc_info[1]):
        record.msg, record.args = f"{record.getMessage()}\n{safe_traceback(error)}", ()
        record.exc_info = None


def mask_record(record: logging.LogRecord) -> None:
    """vLLM's records go to its own formatter, which masks nothing."""
    if (record.name or "").partition(".")[0] != "vllm":
        return
    with contextlib.suppress(TypeError, ValueError):  # logging reports a bad template itself
        text = record.getMessage()
        if (masked := mask_secrets(text)) != text:
            record.msg, record.args = masked, ()
    if record.exc_info:
        record.exc_text = mask_secrets(logging.Formatter().formatException(record.exc_info))


def withhold_in_warnings(may_quote_a_job: Callable[[], bool]) -> None:
    """Pydantic, for one, warns of a value by quoting it. The category and the place are kept."""
    format_warning = warnings.formatwarning

    def safely(message: Warning | str, *args: Any, **options: Any) -> str:
        return format_warning(WITHHELD if may_quote_a_job() else message, *args, **options)

    warnings.formatwarning = safely


def _safe_message(record: logging.LogRecord) -> str:
    template, frame = str(record.msg), _frame_of(record)
    if frame is None:
        return WITHHELD
    is_a_constant = any(value is record.msg for value in list(frame.f_globals.values()))
    if template not in frame.f_code.co_consts and not is_a_constant:
        return words_from([frame.f_code], template)
    if not record.args or isinstance(record.args, Mapping):
        return template
    try:
        return template % tuple(map(_safe_value, record.args))
    except (TypeError, ValueError):
        return template


def _safe_value(value: object) -> object:
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {safe_text(value)}"
    return value if value is None or isinstance(value, numbers.Number) else WITHHELD


def _frame_of(record: logging.LogRecord) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_filename, frame.f_lineno) != (record.pathname, record.lineno):
        frame = frame.f_back
    return frame
