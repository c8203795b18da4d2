"""Stands between vLLM's handlers and the engine, for each prompt that they send it."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from vllm.exceptions import VLLMClientError

from vllm_worker.engine.call import current_call


def watch_generation(llm: Any) -> None:
    generate = llm.generate

    async def watched(
        prompt: Any, params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[Any, None]:
        call = current_call.get()
        try:
            async with contextlib.aclosing(
                generate(prompt, params, request_id, **options)
            ) as outputs:
                async for output in outputs:
                    # A reply that is not streamed has one output, which knows when it began.
                    if call and not call.first_token_at and output.metrics:
                        call.first_token_at = output.metrics.first_token_ts or None
                    yield output
        except VLLMClientError as error:
            if call and call.request.prompts > 1:
                name_the_prompt(error, request_id.rpartition("-")[2].rpartition("_")[2])
            raise

    llm.generate = watched


def name_the_prompt(error: Exception, index: object) -> None:
    error.args = (f"Prompt {index}: {error.args[0]}", *error.args[1:])
