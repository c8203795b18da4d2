"""Stands between vLLM's handlers and the engine, for each prompt that they send it."""

import contextlib
import weakref
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.sampling_params import RequestOutputKind

from vllm_worker.codes import Code
from vllm_worker.engine.call import Call, current_call
from vllm_worker.engine.front.grammars import GrammarTrials
from vllm_worker.engine.front.media import MediaBudget
from vllm_worker.engine.front.nan_watch import nan_behind
from vllm_worker.engine.front.refusing import name_the_prompt, refusing
from vllm_worker.engine.front.sharing import Sharing
from vllm_worker.errors import WorkerError
from vllm_worker.job_limits import JobLimits

Outputs = AsyncGenerator[Any, None]


class Generating:
    def __init__(self, llm: Any, limits: JobLimits, media: MediaBudget | None) -> None:
        self._limits, self._media = limits, media
        self._sharing, self._grammars = Sharing(llm), GrammarTrials(llm, limits)
        self._spent: weakref.WeakKeyDictionary[Call, Counter[str]] = weakref.WeakKeyDictionary()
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
        return self._watched(
            call, lambda **more: send(prompt, params, name, **options | more), prompt, params, name
        )

    async def _watched(
        self, call: Call, send: Callable[..., Outputs], prompt: Any, params: Any, name: str
    ) -> Outputs:
        n, constraint = getattr(params, "n", 1), getattr(params, "structured_outputs", None)
        if self._media:
            self._media.release(call)
        with refusing(), _naming(call, name), _raising_nan():
            tokens = len(prompt.get("prompt_token_ids") or ()) if isinstance(prompt, dict) else 0
            self._spend(call, "max_job_tokens", tokens * n, "prompt tokens (times n) or more")
            if (top := getattr(params, "prompt_logprobs", None)) is not None:
                self._spend(call, "max_job_logprobs", tokens * (1 + abs(top)), "logprobs or more")
            if constraint:
                await self._grammars.check(constraint)
            async with self._sharing.place_for(call.job, n) as place:
                call.reached_engine = True
                outputs = send(priority=place) if self._sharing.is_on else send()
                async with contextlib.aclosing(outputs):
                    async for output in outputs:
                        if not call.first_token_at and (times := getattr(output, "metrics", None)):
                            call.first_token_at = times.first_token_ts or None
                        if output.finished and hasattr(params, "n"):
                            self._check_end(call, output, params)
                        yield output

    def _check_end(self, call: Call, output: Any, params: Any) -> None:
        if params.structured_outputs and any(o.finish_reason == "error" for o in output.outputs):
            message = "The output's constraint cannot be met: no text fits it from some point on."
            raise WorkerError(Code.INVALID_REQUEST, message, "Correct the schema or grammar.")
        if params.logprobs is not None and params.output_kind != RequestOutputKind.DELTA:
            count = sum(len(one.token_ids) for one in output.outputs) * (1 + abs(params.logprobs))
            self._spend(call, "max_job_logprobs", count, "logprobs or more")

    def _spend(self, call: Call, limit: str, amount: int, what: str) -> None:
        spent = self._spent.setdefault(call, Counter())
        spent[limit] += amount
        self._limits.check(limit, spent[limit], what)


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
