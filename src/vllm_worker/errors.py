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


class WorkerError(Exception):
    """No secret of the environment gets into one, so it is safe to log or send as it is."""

    def __init__(
        self, code: Code | str, message: str, hint: str = "", blame: Blame = Blame.REQUEST
    ) -> None:
        self.code = code
        self.message = mask_secrets(message)
        self.hint = mask_secrets(hint)
        self.blame = blame
        # All four go to `args`, so the error can be pickled across processes.
        super().__init__(code, self.message, self.hint, blame)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" + (f"\nFix: {self.hint}" if self.hint else "")

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "message": self.message,
            "hint": self.hint,
            "retryable": self.blame is Blame.HOST,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict())
