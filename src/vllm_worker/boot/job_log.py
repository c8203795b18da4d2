"""One structured log line per job. It holds no text of the caller's but the job's id."""

import json
import logging
import time
from types import TracebackType
from typing import Self

from vllm_worker.errors import WorkerError

logger = logging.getLogger(__name__)


class JobLog:
    def __init__(self, job_id: object) -> None:
        self.route: str | None = None
        self.usage: tuple[int, int] | None = None
        self.outcome: str | None = None
        self._id = job_id
        self._started = time.monotonic()
        self._first_output_ms: float | None = None

    def saw_output(self) -> None:
        if self._first_output_ms is None:
            self._first_output_ms = self._elapsed_ms()

    def fail(self, error: WorkerError) -> None:
        self.outcome = error.code

    def _elapsed_ms(self) -> float:
        return round((time.monotonic() - self._started) * 1000, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, WorkerError):
            self.fail(error)
        ending = "internal_error" if isinstance(error, Exception) else "cancelled"
        input_tokens, output_tokens = self.usage or (None, None)
        line = {
            "id": self._id,
            "route": self.route,
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "first_token_ms": self._first_output_ms,
            "total_ms": self._elapsed_ms(),
            "outcome": self.outcome or (ending if error else "completed"),
        }
        logger.info("job %s", json.dumps(line))
