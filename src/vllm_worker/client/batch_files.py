"""The input and the output of `vllm-worker batch`, both in OpenAI's batch format."""

import contextlib
import fcntl
import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from vllm_worker.client.endpoint_spec import invalid_option
from vllm_worker.client.lines import Line
from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.jobs.batch import input_in
from vllm_worker.jobs.whole_reply import read_usage

_ELSEWHERE = "Name a new file for the output. Nothing was changed."


def id_of(line: Line) -> str:
    """It ties a result to the text of its row, which is all that going on needs."""
    digest = hashlib.sha256(line.text.encode(errors="surrogatepass")).hexdigest()
    return f"batch_req_v1_{digest[:24]}"


@dataclass
class Row:
    line: Line
    custom_id: object = None
    job_input: object = None
    output: object = None
    error: WorkerError | None = None
    tries: int = 0

    @classmethod
    def of(cls, line: Line) -> "Row":
        row = cls(line)
        try:
            value = line.parse()
            row.custom_id = value.get("custom_id") if isinstance(value, dict) else None
            row.job_input = input_in(value)
        except ValueError as error:
            row.error = WorkerError(Code.INVALID_REQUEST, f"It {error}.", "Correct the line.")
        except WorkerError as error:
            row.error = error
        return row

    def result(self, place: int) -> dict[str, Any]:
        """`place` counts the rows, so that equal rows get different ids."""
        response, error = {"status_code": 200, "request_id": None, "body": self.output}, None
        if self.error:
            message = f"Line {self.line.number}: {self.error.message} {self.error.hint}".rstrip()
            error = {"code": self.error.code, "message": message, "line": self.line.number}
        return {
            "id": f"{id_of(self.line)}_{place}",
            "custom_id": self.custom_id,
            "response": None if error else response,
            "error": error,
        }


@dataclass
class Totals:
    rows: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    def add(self, result: dict[str, Any]) -> None:
        self.rows += 1
        self.failed += bool(result["error"])
        usage = read_usage((result["response"] or {}).get("body")) or (0, 0)
        self.input_tokens += usage[0]
        self.output_tokens += usage[1]


class ResultFile:
    """It is only ever appended to, in the input's order, so it is its own record of progress."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.totals = Totals()
        self._path, self._file = path, file

    def skip_done(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Returns the lines that have no result yet."""
        self._file.seek(0)
        for written in self._file:
            line = next(lines, None)
            start = f'{{"id": "{id_of(line)}_{self.totals.rows + 1}"'.encode() if line else b"\n"
            if (
                line
                and not written.endswith(b"\n")
                and written[: len(start)] == start[: len(written)]
            ):
                self._file.truncate(self._file.tell() - len(written))  # cut short by a kill
                return itertools.chain([line], lines)
            try:
                if not written.startswith(start):
                    raise ValueError
                self.totals.add(json.loads(written))
            except (ValueError, KeyError):
                row = f"input's line {line.number}" if line else "input, which has ended"
                message = (
                    f"Line {self.totals.rows + 1} of {self._path} is not a result of the {row}."
                )
                raise invalid_option(message, _ELSEWHERE) from None
        return lines

    def append(self, rows: list[Row]) -> None:
        results = [row.result(place) for place, row in enumerate(rows, self.totals.rows + 1)]
        text = "".join(f"{json.dumps(result, ensure_ascii=False)}\n" for result in results)
        self._file.write(text.encode(errors="backslashreplace"))
        self._file.flush()
        for result in results:
            self.totals.add(result)


@contextlib.contextmanager
def open_results(path: Path) -> Iterator[ResultFile]:
    try:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield ResultFile(path, file)
    except BlockingIOError:
        raise invalid_option(f"Another command is writing to {path}.", "Let it end.") from None
    except OSError as error:
        message = f"{path} cannot be written: {error.strerror}."
        raise invalid_option(message, "Correct that, and run the same command again.") from None
