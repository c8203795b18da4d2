"""Has vLLM know a picture, a sound or a video by its content alone.

A part's `uuid` would otherwise be its key in every cache, whoever sent it first.
"""

from typing import Any

from vllm_worker.codes import Code
from vllm_worker.engine.front.refusals import refusing
from vllm_worker.errors import WorkerError


def ignore_media_names(renderer: Any) -> None:
    process, process_async = renderer.process_for_engine, renderer.process_for_engine_async

    def in_thread(prompt: Any, *args: Any, **options: Any) -> Any:
        _drop_names(prompt)
        return process(prompt, *args, **options)

    async def on_loop(prompt: Any, *args: Any, **options: Any) -> Any:
        with refusing():
            _drop_names(prompt)
        return await process_async(prompt, *args, **options)

    renderer.process_for_engine, renderer.process_for_engine_async = in_thread, on_loop


def _drop_names(prompt: Any) -> None:
    for part in filter(None, (prompt, prompt.get("encoder_prompt"), prompt.get("decoder_prompt"))):
        part.pop("multi_modal_uuids", None)
        for items in (part.get("multi_modal_data") or {}).values():
            if items is None or (isinstance(items, list) and any(item is None for item in items)):
                raise WorkerError(
                    Code.INVALID_REQUEST,
                    'A media part has no data, and a "uuid" cannot stand in for it.',
                    "Send the file or its URL each time. The worker recognises a repeated one.",
                )
