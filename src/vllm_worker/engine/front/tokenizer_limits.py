"""Makes a prompt that is too long cost no more to tokenise than one that fits.

vLLM tokenises a whole text before it counts the tokens, and all prompts of a request at once.
"""

import asyncio
from collections.abc import Sequence

from vllm.exceptions import VLLMClientError, VLLMValidationError

from vllm_worker.engine.front.protocols import Prompt, Renderer, TokenizeParams, Tokenizer
from vllm_worker.engine.front.refusals import name_the_prompt, refuse
from vllm_worker.errors import WorkerError
from vllm_worker.limits import JobLimits, exceeded

_PROMPTS_AT_A_TIME = 64
_PIECE_CHARACTERS = 32_000
# Few texts have more characters per token, so only a longer one is worth counting beforehand.
_CHARACTERS_A_TOKEN = 6


class TokenizerLimits:
    def __init__(self, renderer: Renderer, limits: JobLimits) -> None:
        self._renderer = renderer
        self._most = limits.characters_for(renderer.model_config.max_model_len)

    def bound(self, prompt: Prompt, params: TokenizeParams) -> Prompt:
        """Raises if the text is too long, or cuts it if the request asks for truncation."""
        if not self._is_long(prompt):
            return prompt
        if "encoder_prompt" in prompt:
            bounded, decoder = prompt.copy(), prompt.get("decoder_prompt")
            bounded["encoder_prompt"] = self.bound(prompt["encoder_prompt"], params)
            bounded["decoder_prompt"] = decoder and self.bound(decoder, params)
            return bounded
        tokenizer, most = self._renderer.tokenizer, self._most
        # vLLM's own check comes first. It may refuse or cut the text by the context's length.
        text = params.apply_pre_tokenization(tokenizer, prompt.copy())["prompt"]
        truncates = params.truncate_prompt_tokens is not None
        if len(text) > most and truncates:
            side = params.truncation_side or tokenizer.truncation_side
            return {**prompt, "prompt": text[-most:] if side == "left" else text[:most]}
        if len(text) > most:
            raise exceeded(f"A prompt has {len(text):,} characters", most, "MAX_PROMPT_CHARACTERS")
        if params.max_input_tokens and not truncates:
            _count_in_pieces(tokenizer, text, params.max_input_tokens)
        return prompt

    async def bound_async(self, prompt: Prompt, params: TokenizeParams) -> Prompt:
        if not self._is_long(prompt):
            return prompt
        threads = self._renderer._executor
        return await asyncio.wrap_future(threads.submit(self.bound, prompt, params))

    async def tokenize_in_batches(
        self, prompts: Sequence[Prompt], params: TokenizeParams
    ) -> list[Prompt]:
        """Large jobs then take turns. An error says which prompt it is about."""
        done: list[Prompt] = []
        for start in range(0, len(prompts), _PROMPTS_AT_A_TIME):
            batch = prompts[start : start + _PROMPTS_AT_A_TIME]
            work = (self._renderer.tokenize_prompt_async(prompt, params) for prompt in batch)
            for result in await asyncio.gather(*work, return_exceptions=True):
                if isinstance(result, WorkerError):
                    refuse(result.about(f"Prompt {len(done)}") if len(prompts) > 1 else result)
                if isinstance(result, VLLMClientError) and len(prompts) > 1:
                    name_the_prompt(result, len(done))
                if isinstance(result, BaseException):
                    raise result
                done.append(result)
        return done

    def _is_long(self, prompt: Prompt) -> bool:
        """False for a prompt that needs no check, and for one that vLLM will not tokenise."""
        if "encoder_prompt" in prompt:
            parts = (prompt["encoder_prompt"], prompt.get("decoder_prompt"))
            return any(self._is_long(part) for part in parts if part)
        if "prompt_token_ids" in prompt or "prompt_embeds" in prompt:
            return False
        text = prompt.get("prompt")
        if not isinstance(text, str) or self._renderer.tokenizer is None:
            return False
        return len(text) > min(self._most, _PIECE_CHARACTERS)


def _count_in_pieces(tokenizer: Tokenizer, text: str, most: int) -> None:
    if len(text) <= max(_PIECE_CHARACTERS, _CHARACTERS_A_TOKEN * most):
        return
    count = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        piece = text[start : start + _PIECE_CHARACTERS]
        count += len(tokenizer.encode(piece, add_special_tokens=False)) - 8  # a cut adds a few
        if count > most:
            raise VLLMValidationError(
                f"This model's maximum context length is {most} tokens, and the prompt has more."
            )
