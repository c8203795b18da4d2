"""An error is data: what happened, how to fix it, and whose fault it is."""

import json
from enum import StrEnum
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.logs import mask_secrets


class Blame(StrEnum):
    """Decides what the worker does next."""

    REQUEST = "request"  # fail this job
    DEPLOYMENT = "deployment"  # would repeat on any host: answer jobs with it
    HOST = "host"  # another host or moment may do better: retry, then exit


_STATUS: dict[str, int] = {
    Code.UNAUTHORIZED: 401,
    Code.ROUTE_NOT_ALLOWED: 403,
    Code.UNKNOWN_ROUTE: 404,
    Code.UNKNOWN_MODEL: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.LIMIT_EXCEEDED: 413,
    Code.HANDLER_ERROR: 500,
    Code.INTERNAL_ERROR: 500,
    Code.REQUEST_TIMEOUT: 504,
}


class WorkerError(Exception):
    """No secret of the environment gets into one, so it is safe to log or send as it is."""

    def __init__(
        self,
        code: Code | str,
        message: str,
        hint: str = "",
        blame: Blame = Blame.REQUEST,
        status: int | None = None,
    ) -> None:
        self.status = status or _STATUS.get(code, 400 if blame is Blame.REQUEST else 503)
        self.code = code
        self.message = mask_secrets(message)
        self.hint = mask_secrets(hint)
        self.blame = blame
        # All go to `args`, so the error can be pickled across processes.
        super().__init__(code, self.message, self.hint, blame, self.status)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" + (f"\nFix: {self.hint}" if self.hint else "")

    def about(self, subject: str) -> "WorkerError":
        """The same error, said of one part of a job."""
        message = f"{subject}: {self.message}"
        return WorkerError(self.code, message, self.hint, self.blame, self.status)

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "message": self.message,
            "hint": self.hint,
            "retryable": self.blame is Blame.HOST,
            "status": self.status,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict())
