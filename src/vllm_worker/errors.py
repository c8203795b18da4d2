"""An error is data: what happened, how to fix it, and whose fault it is."""

import json
import logging
from enum import StrEnum
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.privacy.addresses import hide_addresses, without_owners_parts
from vllm_worker.privacy.secrets import mask_secrets
from vllm_worker.privacy.tracebacks import safe_traceback

logger = logging.getLogger(__name__)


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
    """No secret of the environment gets into one. Callers get `to_dict`, which says less still."""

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
        self.message = mask_secrets(message, keeps_queries=blame is Blame.REQUEST)
        self.hint = mask_secrets(hint, keeps_queries=blame is Blame.REQUEST)
        self.blame = blame
        # All go to `args`, so the error can be pickled across processes.
        super().__init__(code, self.message, self.hint, blame, self.status)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" + (f"\nFix: {self.hint}" if self.hint else "")

    def copy(
        self,
        *,
        message: str | None = None,
        hint: str | None = None,
        blame: Blame | None = None,
        status: int | None = None,
    ) -> "WorkerError":
        """This error with the given parts changed, and without its traceback."""
        # The status follows from the blame unless it was given.
        same_status = self.status if blame in (None, self.blame) else None
        return WorkerError(
            self.code,
            self.message if message is None else message,
            self.hint if hint is None else hint,
            blame or self.blame,
            status or same_status,
        )

    def about(self, subject: str) -> "WorkerError":
        """The same error, said of one part of a job."""
        return self.copy(message=f"{subject}: {self.message}")

    def for_callers(self) -> "WorkerError":
        message, hint = without_owners_parts(self.message), without_owners_parts(self.hint)
        if (message, hint) != (self.message, self.hint):
            hint = f"{hint} The worker's log says more.".lstrip()
        if self.blame is not Blame.REQUEST:  # else an address in it is the caller's own
            message, hint = hide_addresses(message), hide_addresses(hint)
        if (message, hint) == (self.message, self.hint):
            return self
        return self.copy(message=message, hint=hint)

    def to_dict(self) -> dict[str, Any]:
        return self.for_callers().to_owners_dict()

    def to_owners_dict(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "message": self.message,
            "hint": self.hint,
            "retryable": self.blame is Blame.HOST,
            "status": self.status,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict())


def internal_error(error: BaseException) -> WorkerError:
    """Logs a bug of the worker's own, and words it for the caller."""
    logger.error("the worker hit an unexpected error\n%s", safe_traceback(error))
    message = f"The worker hit an unexpected {type(error).__name__}."
    hint = "The worker's log has the traceback; please report it."
    return WorkerError(Code.INTERNAL_ERROR, message, hint, Blame.REQUEST)
