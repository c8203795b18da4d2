"""Stands between vLLM's handlers and the engine, for each prompt that they send it."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.sampling_params import RequestOutputKind

from vllm_worker.codes import Code
from vllm_worker.engine.call import Call, current_call
from vllm_worker.engine.front.fair_queue import FairQueue
from vllm_worker.engine.front.grammars import GrammarTrials
from vllm_worker.engine.front.job_use import Constraints, Totals
from vllm_worker.engine.front.media import MediaBudget
from vllm_worker.engine.front.nan_watch import nan_behind
from vllm_worker.engine.front.refusals import name_the_prompt, refusing
from vllm_worker.errors import WorkerError
from vllm_worker.limits import JobLimits

Outputs = AsyncGenerator[Any, None]


class Generation:
    def __init__(self, llm: Any, limits: JobLimits, media: MediaBudget | None) -> None:
        self._media, self._sharing, self._totals = media, FairQueue(llm), Totals(limits)
        self._constraints = Constraints(GrammarTrials(llm, limits).check, limits)
        generate, encode = llm.generate, llm.encode
        llm.generate = lambda prompt, sampling_params, request_id, **options: self._run(
            generate, prompt, sampling_params, request_id, options
        )
        llm.encode = lambda prompt, pooling_params, request_id, **options: self._run(
            encode, prompt, pooling_params, request_id, options
        )

    def _run(
        self, send: Callable[..., Outputs], prompt: Any, params: Any, name: str, options: Any
    ) -> Outputs:
        if (call := current_call.get()) is None:
            return send(prompt, params, name, **options)
        return self._watched(call, send, prompt, params, name, options)

    async def _watched(
        self,
        call: Call,
        send: Callable[..., Outputs],
        prompt: Any,
        params: Any,
        name: str,
        options: dict[str, Any],
    ) -> Outputs:
        n, constraint = getattr(params, "n", 1), getattr(params, "structured_outputs", None)
        if self._media:
            self._media.note_prompt(call, prompt)
        # For a beam's steps and a sound's timestamps, vLLM asks for tokens and logprobs of its own
        # accord, and drops them. They would use up a long batch's totals.
        is_vllms_own = "-beam-" in name or call.request.path.startswith("/v1/audio/")
        spend = functools.partial(self._totals.spend, call if is_vllms_own else call.job)
        with refusing(), _naming(call, name), _raising_nan():
            tokens = len(prompt.get("prompt_token_ids") or ()) if isinstance(prompt, dict) else 0
            top = getattr(params, "prompt_logprobs", None)
            spend(tokens=tokens * n, logprobs=0 if top is None else tokens * (1 + abs(top)))
            async with (
                self._constraints.holding(call.job, constraint),
                self._sharing.place_for(call.job, n) as place,
            ):
                call.reached_engine = True
                if self._sharing.is_on:
                    options = options | {"priority": place}
                outputs = counting_logprobs(
                    lambda asked: send(prompt, asked, name, **options), params, spend
                )
                async with contextlib.aclosing(outputs):
                    async for output in outputs:
                        if not call.first_token_at and (times := getattr(output, "metrics", None)):
                            call.first_token_at = times.first_token_ts or None
                        if constraint and output.finished:
                            _check_constraint_was_met(output)
                        yield output


def counting_logprobs(
    send: Callable[[Any], Outputs], params: Any, spend: Callable[..., None]
) -> Outputs:
    """Those of a stream are passed on as they come, and so are not counted."""
    if getattr(params, "logprobs", None) is None or params.output_kind == RequestOutputKind.DELTA:
        return send(params)
    return _counted(send, params, spend)


async def _counted(
    send: Callable[[Any], Outputs], params: Any, spend: Callable[..., None]
) -> Outputs:
    # Asked for the end alone, vLLM would gather any number of logprobs before we could count them.
    asked = copy.copy(params)
    asked.output_kind = RequestOutputKind.CUMULATIVE
    choices: dict[int, Any] = {}
    lengths: Counter[int] = Counter()
    async with contextlib.aclosing(send(asked)) as outputs:
        async for output in outputs:
            for choice in output.outputs:
                new_tokens = len(choice.token_ids) - lengths[choice.index]
                lengths[choice.index] += new_tokens
                choices[choice.index] = choice
                spend(logprobs=new_tokens * (1 + abs(params.logprobs)))
            if params.output_kind != RequestOutputKind.FINAL_ONLY:
                yield output
            elif output.finished:
                output.outputs = [choices[index] for index in sorted(choices)]
                yield output


def _check_constraint_was_met(output: Any) -> None:
    if any(choice.finish_reason == "error" for choice in output.outputs):
        message = "The output's constraint cannot be met: no text fits it from some point on."
        raise WorkerError(Code.INVALID_REQUEST, message, "Correct the schema or grammar.")


@contextlib.contextmanager
def _naming(call: Call, request_id: str) -> Iterator[None]:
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
        if ours := nan_behind(error):
            raise ours from None
        raise
