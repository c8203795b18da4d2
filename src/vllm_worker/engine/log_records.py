"""Keeps secrets out of what vLLM and its libraries log, and jobs' text once there are jobs.

Those libraries would quote a bad regex, a tool call that they cannot parse, and whole requests when
the engine dies. A log record keeps its fixed wording, its numbers and its stack frames.
"""

import contextlib
import functools
import logging
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, ModuleType

from vllm_worker.engine import child_faults
from vllm_worker.engine.call import current_call
from vllm_worker.engine.patches.import_hooks import around_import
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.privacy.secrets import mask_secrets
from vllm_worker.privacy.tracebacks import (
    WITHHELD,
    may_log_jobs,
    safe_text,
    safe_traceback,
    words_from,
)

# These also log outside a request's own task. The loggers of the owner's handler are left alone.
_LIBRARIES = ("vllm", "transformers", "asyncio", "uvicorn")
# Throughput figures, in a line that is put together from pieces.
_FIGURES = ("vllm.v1.metrics.", "vllm.v1.spec_decode.metrics")


@functools.cache
def install() -> None:
    """A record factory is used, because vLLM's children set up their log handlers afresh."""
    make_record = logging.getLogRecordFactory()

    def factory(*args: object, **options: object) -> logging.LogRecord:
        record = make_record(*args, **options)
        if child_faults.is_collecting():
            _report_and_clean(record)
        return record

    logging.setLogRecordFactory(factory)
    withhold_in_warnings(_works_on_a_job)


@functools.cache
def keep_the_root_logger() -> None:
    """Importing vLLM's SageMaker routes would turn off the owner's log lines below ERROR."""

    @contextlib.contextmanager
    def restoring(_: ModuleType) -> Iterator[None]:
        root = logging.getLogger()
        touched: list[logging.Logger | logging.Handler] = [root, *root.handlers]
        levels = [(each, each.level) for each in touched]
        try:
            yield
        finally:
            for each, level in levels:
                each.setLevel(level)

    around_import("model_hosting_container_standards.logging_config", restoring)


def _report_and_clean(record: logging.LogRecord) -> None:
    error = sys.exception()
    is_child, is_serving = child_faults.is_child(), child_faults.is_serving()
    if is_child and error is not None and record.exc_info and record.levelno >= logging.ERROR:
        # Every running job is told why the engine died, and one of them may be quoted in that.
        child_faults.report(child_faults.Cause.of(error, may_quote_jobs=is_serving))
    if is_serving and not may_log_jobs():
        withhold_jobs_text(record, in_engine=is_child)
    mask_record(record)


def _works_on_a_job() -> bool:
    is_in_vllm = current_call.get() is not None or child_faults.is_child()
    return is_in_vllm and child_faults.is_serving() and not may_log_jobs()


def withhold_jobs_text(record: logging.LogRecord, *, in_engine: bool) -> None:
    package = (record.name or "").partition(".")[0]
    is_ours = package == "vllm_worker"
    if not (is_ours or in_engine or package in _LIBRARIES or current_call.get()):
        return
    if not is_ours and not (record.name or "").startswith(_FIGURES):
        record.msg, record.args = _safe_message(record), ()
    error = record.exc_info[1] if record.exc_info else None
    if error:
        record.msg, record.args = f"{record.getMessage()}\n{safe_traceback(error)}", ()
        record.exc_info = None


def mask_record(record: logging.LogRecord) -> None:
    """vLLM's records go to its own formatter, which masks nothing."""
    if (record.name or "").partition(".")[0] != "vllm":
        return
    with contextlib.suppress(TypeError, ValueError):  # logging reports a bad template itself
        text = record.getMessage()
        masked = mask_secrets(text)
        if masked != text:
            record.msg, record.args = masked, ()
    if record.exc_info:
        record.exc_text = mask_secrets(logging.Formatter().formatException(record.exc_info))


def withhold_in_warnings(may_quote_a_job: Callable[[], bool]) -> None:
    """Pydantic, for one, warns of a value by quoting it. The category and the place are kept."""

    def withholding(format_warning: Callable[..., str]) -> Callable[..., str]:
        def format_safely(message: Warning | str, *args: object, **options: object) -> str:
            return format_warning(WITHHELD if may_quote_a_job() else message, *args, **options)

        return format_safely

    replace("warning_text", {"formatwarning": withholding})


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
