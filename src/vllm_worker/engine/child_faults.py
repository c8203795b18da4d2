"""Carries the real cause of a failure out of vLLM's child processes.

vLLM's parent only says "see root cause above". Its children log the exception, so a log record
factory, which outlasts their logging set-up, copies it to a file that the parent reads. The same
file tells each process when the start is over, after which a record may hold a job's text.
"""

import contextlib
import json
import logging
import os
import sys
import tempfile
import traceback
from dataclasses import dataclass
from typing import Any

from vllm_worker.engine.call import current_call
from vllm_worker.engine.log_records import mask_record, withhold_in_warnings, withhold_jobs_text
from vllm_worker.privacy.tracebacks import may_log_jobs, safe_text
from vllm_worker.system import environment
from vllm_worker.system.wording import shorten

_FILE_VARIABLE = "_WORKER_CHILD_FAULTS"
_SERVING = b"serving\n"
_reports: Any = None
_installed = False


@dataclass(frozen=True)
class Cause:
    types: tuple[str, ...]  # the exception's class and its bases
    text: str

    @classmethod
    def of(cls, error: BaseException, *, may_quote_jobs: bool = False) -> "Cause":
        text = safe_text(error) if may_quote_jobs else str(error)
        if not text and (frames := traceback.extract_tb(error.__traceback__)):
            # vLLM has many a bare `assert`, whose place is all there is to tell.
            last = frames[-1]
            text = f"no message, from line {last.lineno} of {os.path.basename(last.filename)}"
        return cls(tuple(base.__name__ for base in type(error).__mro__), text)

    def __str__(self) -> str:
        return f"{self.types[0]}: {self.text}"


def collect() -> None:
    """Start afresh in the parent, before it starts an engine."""
    global _reports
    # Nameless, so that a killed worker leaves nothing behind.
    _reports = tempfile.TemporaryFile()  # noqa: SIM115
    environment.write({_FILE_VARIABLE: f"/proc/{os.getpid()}/fd/{_reports.fileno()}"})
    install()


def is_collecting() -> bool:
    return environment.shared(_FILE_VARIABLE) is not None


def install() -> None:
    global _installed
    if _installed:
        return
    _installed = True
    make_record = logging.getLogRecordFactory()

    def factory(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        error = sys.exception()
        if not is_collecting():
            return record
        is_child, is_serving = _is_child(), _is_serving()
        if is_child and error is not None and record.exc_info and record.levelno >= logging.ERROR:
            # Every running job is told why the engine died, and one of them may be quoted in it.
            _report(Cause.of(error, may_quote_jobs=is_serving))
        if is_serving and not may_log_jobs():
            withhold_jobs_text(record, in_engine=is_child)
        mask_record(record)
        return record

    logging.setLogRecordFactory(factory)
    withhold_in_warnings(_works_on_a_job)


def _works_on_a_job() -> bool:
    is_in_vllm = current_call.get() is not None or (is_collecting() and _is_child())
    return is_in_vllm and _is_serving() and not may_log_jobs()


def _path() -> str:
    return environment.shared(_FILE_VARIABLE) or ""


def _is_child() -> bool:
    return not _path().startswith(f"/proc/{os.getpid()}/")


def _is_serving() -> bool:
    try:
        with open(_path(), "rb") as file:
            return file.read(len(_SERVING)) == _SERVING
    except OSError:  # the parent has gone
        return True


def _report(cause: Cause) -> None:
    with contextlib.suppress(OSError), open(_path(), "a") as file:
        file.write(json.dumps([cause.types, shorten(cause.text, 4000)]) + "\n")


def causes() -> list[Cause]:
    """What the children have logged, oldest first."""
    _reports.seek(0)
    rows = [json.loads(line) for line in _reports if line.endswith(b"]\n")]
    return [Cause(tuple(types), text) for types, text in rows]


def tell_parent(topic: str, text: str) -> None:
    """Leaves a message for the worker's process, which reads it with `told`."""
    if is_collecting() and _is_child():
        with contextlib.suppress(OSError), open(_path(), "a") as file:
            file.write(json.dumps({topic: text}) + "\n")


def told(topic: str) -> list[str]:
    if _reports is None:
        return []
    _reports.seek(0)
    rows = [json.loads(line) for line in _reports if line.endswith(b"}\n")]
    return [row[topic] for row in rows if topic in row]


def forget() -> None:
    """The start is over."""
    _reports.truncate(0)
    os.pwrite(_reports.fileno(), _SERVING, 0)
