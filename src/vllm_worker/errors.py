"""The worker's one error type. It says what happened, how to fix it, and whose fault it is."""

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
    """Whose fault an error is. This alone decides what the worker does next."""

    REQUEST = "request"  # only this job fails
    DEPLOYMENT = "deployment"  # it would happen on any host, so jobs are answered with the error
    HOST = "host"  # another attempt or host may succeed, so the worker retries and then exits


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
    """An error with a stable `code`, a `message` that names the cause, and a `hint` for the fix.

    The message and the hint pass through `mask_secrets`. That hides a secret from the environment
    if it has at least 8 characters and appears in a known spelling. It is a safety net and not a
    guarantee, so never put a secret into an error on purpose.

    Callers get `to_dict`, which also removes the parts marked `owner_only`. Unless the request is
    to blame, it hides the owner's URLs, hosts and buckets too. The owner gets `to_owners_dict`.
    """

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
        # Passing every field to Exception lets the error be pickled and sent to another process.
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
        """Returns this error with the given fields changed, and without its traceback."""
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
        """Returns this error with `subject`, such as "Prompt 3", in front of its message."""
        return self.copy(message=f"{subject}: {self.message}")

    def for_callers(self) -> "WorkerError":
        """Returns this error without the details that only the endpoint's owner may see."""
        message, hint = without_owners_parts(self.message), without_owners_parts(self.hint)
        if (message, hint) != (self.message, self.hint):
            hint = f"{hint} The worker's log says more.".lstrip()
        # In a request's error, the addresses are the caller's own.
        if self.blame is not Blame.REQUEST:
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
    """Logs an unexpected exception, and returns the error that the caller is given for it."""
    logger.error("the worker hit an unexpected error\n%s", safe_traceback(error))
    message = f"The worker hit an unexpected {type(error).__name__}."
    hint = "The worker's log has the traceback; please report it."
    return WorkerError(Code.INTERNAL_ERROR, message, hint, Blame.REQUEST)
