"""Corrects what vLLM's app tells callers of the worker: its folders, and its bugs."""

import sys
from typing import Any

from vllm.entrypoints.serve.exception_handling import error_response

from vllm_worker.engine.call import current_call
from vllm_worker.privacy.secrets import mask_secrets

_vllms_sanitize = error_response.sanitize_message


def hide_model_folders(app: Any) -> None:
    """A card's `root` is the folder of its files, which is named after their bucket or repo."""
    models = app.state.openai_serving_models
    listing = models.show_available_models

    async def list_without_folders() -> Any:
        found = await listing()
        for card in found.data:
            card.root = card.id
        return found

    models.show_available_models = list_without_folders


def own_up_to_bugs() -> None:
    """Every route words its errors here, whole or streamed, while the exception is in hand."""

    def sanitize(message: str) -> str:
        if call := current_call.get():
            call.fail_if_our_bug(sys.exception())
        return mask_secrets(_vllms_sanitize(message), keeps_queries=True)

    error_response.sanitize_message = sanitize
