"""Masks secrets in the errors that vLLM's app sends, and reports a bug of ours as such."""

import functools
import sys
from collections.abc import Callable

from vllm_worker.engine.call import current_call
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.privacy.secrets import mask_secrets


@functools.cache
def check_error_messages() -> None:
    replace("error_messages", {"sanitize_message": _checking})


def _checking(sanitize: Callable[[str], str]) -> Callable[[str], str]:
    def sanitize_and_check(message: str) -> str:
        # Every route calls this for an error, streamed or not, while it handles the exception.
        call = current_call.get()
        if call:
            call.fail_if_our_bug(sys.exception())
        return mask_secrets(sanitize(message), keeps_queries=True)

    return sanitize_and_check
