"""Fails a request with an error of ours, from inside vLLM's app."""

from typing import NoReturn

from vllm.exceptions import VLLMValidationError

from vllm_worker.engine.call import current_call
from vllm_worker.errors import WorkerError


def refuse(error: WorkerError) -> NoReturn:
    if call := current_call.get():
        call.abort(error)
    raise VLLMValidationError(error.message)  # unwinds vLLM's handler, with no traceback logged
