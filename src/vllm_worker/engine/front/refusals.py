"""Fails a request with an error of ours, from inside vLLM's app."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from starlette.responses import Response
from vllm.exceptions import VLLMValidationError

from vllm_worker.engine.call import current_call
from vllm_worker.errors import WorkerError


def refuse(error: WorkerError) -> NoReturn:
    if call := current_call.get():
        call.abort(error)
    raise VLLMValidationError(error.message)  # unwinds vLLM's handler, with no traceback logged


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        refuse(error)


def name_the_prompt(error: Exception, index: int) -> None:
    error.args = (f"Prompt {index}: {error.args[0]}", *error.args[1:])


async def handle_our_error(request: Any, error: Exception) -> Any:
    """For one that was raised in a thread, and reaches the app's handlers as it is."""
    if (call := current_call.get()) and isinstance(error, WorkerError):
        call.abort(error)
    return Response(status_code=400)
