"""Runs some rows as a job, again and in smaller jobs where needed, until each has its outcome."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec

from vllm_worker.client.batch_files import Row
from vllm_worker.client.callers import QueueCaller
from vllm_worker.client.replies import Job, error_from, output_of
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError

T = TypeVar("T")

_MOST_ROWS = 128
_USUAL_BYTES = 1_000_000  # of a job's input, and of its result
_LONGEST_USUAL_SECONDS = 30
_TRIES_ALONE, _MOST_TRIES = 3, 12
_OUTAGE_SECONDS = 600
_GONE, _TOO_MANY = 404, 429
# A row gets these for the company that it is in, and may succeed in a smaller job.
_TOO_MUCH = {Code.REQUEST_TIMEOUT, Code.LIMIT_EXCEEDED, Code.RESULT_TOO_LARGE, Code.RESULT_REFUSED}
# A row may be what causes these. Any other fault of the endpoint stops the run, and fails no row.
_MAYBE_THE_ROWS = {
    *(Code.ENGINE_DIED, Code.ENGINE_HUNG, Code.ENGINE_ERROR, Code.NOT_A_NUMBER),
    *(Code.REPLY_CUT_SHORT, Code.JOB_FAILED, Code.ADAPTER_NOT_READY),
}
_ENDS_THE_RUN = {Code.UNAUTHORIZED, Code.RUNPOD_UNREACHABLE, Code.RUNPOD_REFUSED}


class Stopped(Exception):
    pass


class OpenJobs:
    """The jobs that have been sent and have not ended. A file keeps them for after a kill."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._ids: set[str] = set()
        with contextlib.suppress(OSError, msgspec.DecodeError, KeyError):
            self._ids = msgspec.json.decode(path.read_bytes(), type=dict[str, set[str]])["jobs_v1"]

    def add(self, job_id: str) -> None:
        with self._lock, contextlib.suppress(OSError):  # without it, those jobs just run
            self._ids.add(job_id)
            self._path.write_bytes(msgspec.json.encode({"jobs_v1": self._ids}))

    def discard(self, job_id: str) -> None:
        with self._lock:
            self._ids.discard(job_id)

    def cancel_all(self, caller: QueueCaller) -> None:
        with self._lock:
            ids, self._ids = self._ids, set()
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(caller.cancel, ids))
        with contextlib.suppress(OSError):
            self._path.unlink()


class RowSender:
    """Many threads use it at once."""

    def __init__(
        self, caller: QueueCaller, jobs: OpenJobs, job_timeout: float, *, one_by_one: bool
    ) -> None:
        self.rows_a_job = 1 if one_by_one else 2
        self.stop = threading.Event()
        self._caller, self._jobs, self._one_by_one = caller, jobs, one_by_one
        self._usual_seconds = min(job_timeout / 10, _LONGEST_USUAL_SECONDS)

    def is_full(self, rows: list[Row]) -> bool:
        size = sum(len(row.line.text) for row in rows)
        return len(rows) >= self.rows_a_job or size >= _USUAL_BYTES

    def finish(self, rows: list[Row]) -> list[Row]:
        """Gives each row its output or its error. Raises WorkerError if the run cannot go on."""
        parts = [[row for row in rows if not row.error]]
        while parts:
            part = parts.pop()
            again = [row for row in part and self._run(part) if self._is_worth_more(row, len(part))]
            if again and self.stop.wait(min(2.0 ** (again[0].tries - 3), 30)):
                raise Stopped
            # One failure that can be retried says nothing about the rows, so they stay together.
            is_chance = all(r.tries == 1 and r.error and r.error.blame is Blame.HOST for r in again)
            middle = 0 if is_chance else len(again) // 2
            parts += filter(None, (again[middle:], again[:middle]))
        return rows

    def _is_worth_more(self, row: Row, company: int) -> bool:
        error = row.error
        if error is None:
            return False
        if error.code in _TOO_MUCH or isinstance(error, _Shared):
            return company > 1 or (error.code == Code.REQUEST_TIMEOUT and row.tries < _TRIES_ALONE)
        if error.code in _MAYBE_THE_ROWS:
            return error.blame is Blame.HOST and (company > 1 or row.tries < _TRIES_ALONE)
        if error.blame is Blame.HOST and row.tries >= _MOST_TRIES:
            raise error
        return error.blame is Blame.HOST

    def _run(self, rows: list[Row]) -> list[Row]:
        inputs = [row.job_input for row in rows]
        for row in rows:
            row.tries, row.error = row.tries + 1, None
        try:
            job = self._await_job(inputs[0] if self._one_by_one else {"batch": inputs})
            output = output_of(job)
        except WorkerError as error:
            if error.blame is Blame.DEPLOYMENT or error.code in _ENDS_THE_RUN:
                raise
            is_shared = error.blame is Blame.REQUEST
            for row in rows:
                row.error = _Shared(error.code, error.message, error.hint) if is_shared else error
        else:
            if self._one_by_one:
                rows[0].output = output
                return rows
            for row, result in zip(rows, _results_in(output, len(rows)), strict=True):
                row.output = result.output
                row.error = error_from(result.error) if result.error else None
            self._resize(len(rows), job)
        if any(row.error and row.error.code in _TOO_MUCH for row in rows) and len(rows) > 1:
            self.rows_a_job = min(self.rows_a_job, len(rows) // 2)
        return rows

    def _resize(self, rows: int, job: Job) -> None:
        """Jobs grow until they take a small part of the job timeout, or have a large result."""
        by_time = self._usual_seconds * 1000 / max(1, job.get("executionTime") or 0)
        by_size = _USUAL_BYTES / len(msgspec.json.encode(job.get("output")))
        fitting = int(rows * min(by_time, by_size))
        self.rows_a_job = max(1, min(fitting, max(2 * rows, self.rows_a_job), _MOST_ROWS))

    def _await_job(self, job_input: object) -> Job:
        job_id = self._patiently(lambda: self._caller.submit(job_input))
        self._jobs.add(job_id)
        try:
            job = None
            while job is None:
                job = self._patiently(lambda: self._caller.final_status(job_id))
        except WorkerError as error:
            if error.status != _GONE:
                raise
            raise WorkerError(Code.JOB_FAILED, "RunPod has lost the job.", "", Blame.HOST) from None
        self._jobs.discard(job_id)
        if self.stop.is_set() and job["status"] == "CANCELLED":
            raise Stopped
        return job

    def _patiently(self, request: Callable[[], T]) -> T:
        end = time.monotonic() + _OUTAGE_SECONDS
        for failures in itertools.count():
            if self.stop.wait(min(2**failures - 1, 15)):
                break
            try:
                return request()
            except WorkerError as error:
                is_passing = error.code == Code.RUNPOD_UNREACHABLE or error.status == _TOO_MANY
                if not is_passing or time.monotonic() > end:
                    raise
        raise Stopped


class _Shared(WorkerError):
    """A whole job was refused, so any of its rows may be the cause."""


class _Result(msgspec.Struct):
    output: object = None
    error: dict[str, object] | None = None


class _Output(msgspec.Struct):
    results: list[_Result]


def _results_in(output: object, count: int) -> list[_Result]:
    with contextlib.suppress(msgspec.ValidationError):
        results = msgspec.convert(output, _Output).results
        if len(results) == count:
            return results
    message = "The endpoint's reply to a batch job is not that of the stock handler."
    raise WorkerError(Code.HANDLER_ERROR, message, "Pass --one-by-one.", Blame.DEPLOYMENT)
