"""Fails a request with an error of ours, from inside vLLM's app."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

from starlette.responses import Response
from vllm.exceptions import VLLMValidationError

from vllm_worker.engine.call import current_call
from vllm_worker.errors import WorkerError


def refuse(error: WorkerError) -> NoReturn:
    call = current_call.get()
    if call:
        call.abort(error)
    raise VLLMValidationError(error.message)  # unwinds vLLM's handler, with no traceback logged


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Calls `refuse` for an error of ours that the block raises."""
    try:
        yield
    except WorkerError as error:
        refuse(error)


def name_the_prompt(error: Exception, index: int) -> None:
    error.args = (f"Prompt {index}: {error.args[0]}", *error.args[1:])


async def handle_our_error(request: object, error: Exception) -> Response:
    """The app's handler for an error of ours that was raised without `refuse`, as in a thread."""
    call = current_call.get()
    if call and isinstance(error, WorkerError):
        call.abort(error)
    return Response(status_code=400)
