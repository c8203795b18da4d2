"""Makes vLLM identify an image, a sound or a video by its content alone.

vLLM otherwise takes a part's `uuid` as its key in every cache. A caller who sends the same `uuid`
as another would then get that caller's image.
"""

from vllm_worker.codes import Code
from vllm_worker.engine.front.protocols import Prompt
from vllm_worker.engine.patches.missing_names import require
from vllm_worker.engine.patches.rows import Feature
from vllm_worker.errors import WorkerError


def check_media_of(prompt: Prompt) -> None:
    """Removes the prompt's `uuid` values, and raises if one of them came without its file."""
    for part in filter(None, (prompt, prompt.get("encoder_prompt"), prompt.get("decoder_prompt"))):
        part.pop("multi_modal_uuids", None)
        for items in (part.get("multi_modal_data") or {}).values():
            require(Feature.MEDIA)
            if items is None or (isinstance(items, list) and any(item is None for item in items)):
                raise WorkerError(
                    Code.INVALID_REQUEST,
                    'A media part has no data, and a "uuid" cannot stand in for it.',
                    "Send the file or its URL each time. The worker recognises a repeated one.",
                )
