"""An error is data: what happened, how to fix it, and whose fault it is."""

import json
from enum import StrEnum
from typing import Any


class Blame(StrEnum):
    """Decides what the worker does next."""

    REQUEST = "request"  # fail this job
    DEPLOYMENT = "deployment"  # would repeat on any host: answer jobs with it
    HOST = "host"  # another host or moment may do better: retry, then exit


class WorkerError(Exception):
    def __init__(self, code: str, message: str, hint: str, blame: Blame) -> None:
        # All four go to `args`, so the error can be pickled across processes.
        super().__init__(code, message, hint, blame)
        self.code = code
        self.message = message
        self.hint = hint
        self.blame = blame

    def __str__(self) -> str:
        return f"{self.code}: {self.message}\nFix: {self.hint}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "message": self.message,
            "hint": self.hint,
            "retryable": self.blame is Blame.HOST,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict())
