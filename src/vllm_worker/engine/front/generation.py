"""Applies a job's limits and checks to each prompt that vLLM's handlers send to the engine."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import cast

from vllm.exceptions import VLLMClientError
from vllm.sampling_params import RequestOutputKind

from vllm_worker.codes import Code
from vllm_worker.engine.call import Call
from vllm_worker.engine.front.cache_hits import clear_cache_hits
from vllm_worker.engine.front.fair_queue import FairQueue
from vllm_worker.engine.front.grammars import GrammarTrials
from vllm_worker.engine.front.job_use import Constraints, Totals
from vllm_worker.engine.front.media import MediaBudget
from vllm_worker.engine.front.nan_watch import nan_behind
from vllm_worker.engine.front.protocols import (
    Adapter,
    Choice,
    EnginePrompt,
    Llm,
    Output,
    Outputs,
    Prompt,
    SamplingParams,
)
from vllm_worker.engine.front.refusals import name_the_prompt, refusing
from vllm_worker.engine.patches.missing_names import require
from vllm_worker.engine.patches.rows import Feature
from vllm_worker.engine.prompts.chats import Chats
from vllm_worker.errors import WorkerError
from vllm_worker.limits import JobLimits


class Generation:
    def __init__(
        self,
        llm: Llm,
        limits: JobLimits,
        media: MediaBudget,
        chats: Chats | None,
        *,
        hides_cache_hits: bool,
    ) -> None:
        self._media, self._chats, self._hides_cache_hits = media, chats, hides_cache_hits
        self._queue, self._totals = FairQueue(llm), Totals(limits)
        self._constraints = Constraints(GrammarTrials(llm, limits).check, limits)

    async def run(
        self,
        call: Call,
        send: Callable[..., Outputs],
        prompt: EnginePrompt,
        params: SamplingParams,
        request_id: str,
        options: dict[str, object],
    ) -> Outputs:
        """`send` is the engine's `generate` or `encode`. The rest are the arguments for it."""
        n, constraint = getattr(params, "n", 1), getattr(params, "structured_outputs", None)
        fields: Prompt = prompt if isinstance(prompt, dict) else {}
        self._media.note_prompt(call, fields)
        # For the steps of a beam search and for audio timestamps, vLLM asks for tokens and logprobs
        # that the caller never gets. They would use up the totals of a long batch.
        is_vllms_own = "-beam-" in request_id or call.request.path.startswith("/v1/audio/")
        spend = functools.partial(self._totals.spend, call if is_vllms_own else call.job)
        with refusing(), _naming_the_prompt(call, request_id), _raising_nan():
            if constraint:
                require(Feature.STRUCTURED_OUTPUT)
            tokens = len(fields.get("prompt_token_ids") or ())
            top = getattr(params, "prompt_logprobs", None)
            spend(tokens=tokens * n, logprobs=0 if top is None else tokens * (1 + abs(top)))
            async with (
                self._constraints.holding(call.job, constraint),
                self._queue.place_for(call.job, n) as place,
            ):
                call.reached_engine = True
                if self._queue.is_on:
                    options = options | {"priority": place}
                if self._chats:
                    adapter = cast(Adapter | None, options.get("lora_request"))
                    params = await self._chats.params_for(call, fields, params, adapter)
                outputs = counting_logprobs(
                    lambda asked: send(prompt, asked, request_id, **options), params, spend
                )
                async with contextlib.aclosing(outputs):
                    async for output in outputs:
                        _note_first_token(call, output)
                        if constraint and output.finished:
                            _check_constraint_was_met(output)
                        if self._hides_cache_hits:
                            clear_cache_hits(call, output)
                        yield output


def counting_logprobs(
    send: Callable[[SamplingParams], Outputs], params: SamplingParams, spend: Callable[..., None]
) -> Outputs:
    """A stream's logprobs are passed on as they come and are not kept, so they are not counted."""
    top = getattr(params, "logprobs", None)
    if top is None or params.output_kind == RequestOutputKind.DELTA:
        return send(params)
    return _counted(send, params, lambda tokens: spend(logprobs=tokens * (1 + abs(top))))


async def _counted(
    send: Callable[[SamplingParams], Outputs], params: SamplingParams, count: Callable[[int], None]
) -> Outputs:
    # If vLLM were asked only for the final output, it would gather any number of logprobs first.
    asked = copy.copy(params)
    asked.output_kind = RequestOutputKind.CUMULATIVE
    choices: dict[int, Choice] = {}
    lengths: Counter[int] = Counter()
    async with contextlib.aclosing(send(asked)) as outputs:
        async for output in outputs:
            for choice in output.outputs:
                new_tokens = len(choice.token_ids) - lengths[choice.index]
                lengths[choice.index] += new_tokens
                choices[choice.index] = choice
                count(new_tokens)
            if params.output_kind != RequestOutputKind.FINAL_ONLY:
                yield output
            elif output.finished:
                output.outputs = [choices[index] for index in sorted(choices)]
                yield output


def _note_first_token(call: Call, output: Output) -> None:
    times = getattr(output, "metrics", None)
    if times and not call.first_token_at:
        call.first_token_at = times.first_token_ts or None


def _check_constraint_was_met(output: Output) -> None:
    if any(choice.finish_reason == "error" for choice in output.outputs):
        message = "The output's constraint cannot be met: no text fits it from some point on."
        raise WorkerError(Code.INVALID_REQUEST, message, "Correct the schema or grammar.")


@contextlib.contextmanager
def _naming_the_prompt(call: Call, request_id: str) -> Iterator[None]:
    """vLLM ends a request's id with the index of its prompt."""
    try:
        yield
    except VLLMClientError as error:
        index = request_id.rpartition("-")[2].rpartition("_")[2]
        if call.request.prompts > 1 and index.isdecimal():
            name_the_prompt(error, int(index))
        raise


@contextlib.contextmanager
def _raising_nan() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        ours = nan_behind(error)
        if ours:
            raise ours from None
        raise
