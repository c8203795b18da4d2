"""Tokenises the prompts of a list one by one, so that a bad one can be named."""

from collections.abc import Sequence
from typing import Any

from vllm.exceptions import VLLMClientError

from vllm_worker.engine.front.generating import name_the_prompt


def tokenize_in_turn(renderer: Any) -> None:
    async def tokenize_prompts(prompts: Sequence[Any], params: Any) -> list[Any]:
        done: list[Any] = []
        try:
            for prompt in prompts:
                done.append(await renderer.tokenize_prompt_async(prompt, params))
        except VLLMClientError as error:
            if len(prompts) > 1:
                name_the_prompt(error, len(done))
            raise
        return done

    renderer.tokenize_prompts_async = tokenize_prompts
