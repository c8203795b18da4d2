"""Carries the real cause of a failure from vLLM's child processes to the worker's process.

vLLM's parent only says "see root cause above". Its children log the exception, and log_records.py
copies that to a file which the parent reads. The same file tells each process when the start is
over, because from then on a log record may hold a job's text.
"""

import contextlib
import json
import os
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from vllm_worker.privacy.tracebacks import safe_text
from vllm_worker.system import environment
from vllm_worker.system.wording import shorten

_FILE_VARIABLE = "_WORKER_CHILD_FAULTS"
_SERVING = b"serving\n"
_CAUSE = "cause"
_ENGINE_FOLDER = f"{Path(__file__).parent}/"
_reports: IO[bytes] | None = None


@dataclass(frozen=True)
class Cause:
    """An exception, in a form that can be passed between processes."""

    types: tuple[str, ...]  # the exception's class and its bases
    text: str
    is_from_our_code: bool = False  # the exception was raised by a line in engine/

    @classmethod
    def of(cls, error: BaseException, *, may_quote_jobs: bool = False) -> "Cause":
        text = safe_text(error) if may_quote_jobs else str(error)
        frames = traceback.extract_tb(error.__traceback__)
        if frames and not text:
            # vLLM has many a bare `assert`, whose place is all there is to tell.
            last = frames[-1]
            text = f"no message, from line {last.lineno} of {os.path.basename(last.filename)}"
        types = tuple(base.__name__ for base in type(error).__mro__)
        return cls(types, text, bool(frames) and frames[-1].filename.startswith(_ENGINE_FOLDER))

    def __str__(self) -> str:
        return f"{self.types[0]}: {self.text}"


def collect() -> None:
    """Opens an empty file for the reports. Call it in the parent, before it starts an engine."""
    global _reports
    # The file has no name, so that a killed worker leaves nothing behind.
    _reports = tempfile.TemporaryFile()  # noqa: SIM115
    environment.write({_FILE_VARIABLE: f"/proc/{os.getpid()}/fd/{_reports.fileno()}"})


def is_collecting() -> bool:
    return environment.shared(_FILE_VARIABLE) is not None


def is_child() -> bool:
    return is_collecting() and not _path().startswith(f"/proc/{os.getpid()}/")


def is_serving() -> bool:
    try:
        with open(_path(), "rb") as file:
            return file.read(len(_SERVING)) == _SERVING
    except OSError:  # the parent has gone
        return True


def _path() -> str:
    return environment.shared(_FILE_VARIABLE) or ""


def tell_parent(topic: str, text: str) -> None:
    """Leaves a message for the worker's process, which reads it with `told`."""
    if is_child():
        with contextlib.suppress(OSError), open(_path(), "a") as file:
            file.write(json.dumps([topic, text]) + "\n")


def told(topic: str) -> list[str]:
    """The children's messages on a topic, oldest first."""
    if _reports is None:
        return []
    content = os.pread(_reports.fileno(), os.fstat(_reports.fileno()).st_size, 0)
    # The last line may be unfinished.
    rows = [json.loads(line) for line in content.splitlines(True) if line.endswith(b"]\n")]
    return [text for row_topic, text in rows if row_topic == topic]


def report(cause: Cause) -> None:
    fields = [cause.types, shorten(cause.text, 4000), cause.is_from_our_code]
    tell_parent(_CAUSE, json.dumps(fields))


def causes() -> list[Cause]:
    """The errors that the children have logged, oldest first."""
    rows = map(json.loads, told(_CAUSE))
    return [Cause(tuple(types), text, is_ours) for types, text, is_ours in rows]


def begin_serving() -> None:
    """Drops the reports of the start, and tells every process that jobs may now be running."""
    if _reports is not None:
        _reports.truncate(0)
        os.pwrite(_reports.fileno(), _SERVING, 0)
