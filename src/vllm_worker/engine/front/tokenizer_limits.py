"""Tokenises so that a long prompt holds up no short one, and costs no more than one that fits.

vLLM has one thread for all jobs, and tokenises a whole text before it counts the tokens.
"""

import asyncio
import contextvars
import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vllm.exceptions import VLLMClientError, VLLMValidationError
from vllm.utils.async_utils import make_async

from vllm_worker.engine.call import Call, current_call
from vllm_worker.engine.front.refusals import name_the_prompt, refuse
from vllm_worker.errors import WorkerError
from vllm_worker.limits import JobLimits, exceeded

_LIGHT_BYTES, _LIGHT_PROMPTS = 32_000, 16
_AT_A_TIME = 64
_PIECE = 32_000
# Few texts have more characters a token, so only a longer one is worth counting beforehand.
_CHARACTERS_A_TOKEN = 6

# Set for light work that may still be slow, and so must not hold up the rest.
own_lane: contextvars.ContextVar[ThreadPoolExecutor | None] = contextvars.ContextVar(
    "own_lane", default=None
)


class JobWeights:
    """A job is as heavy as its unfinished calls together."""

    def __init__(self) -> None:
        self._totals: weakref.WeakKeyDictionary[object, Counter[str]] = weakref.WeakKeyDictionary()
        self._counted: weakref.WeakSet[Call] = weakref.WeakSet()

    def is_job_heavy(self, call: Call) -> bool:
        total = self._totals.setdefault(call.job, Counter())
        if call not in self._counted:
            self._counted.add(call)
            weight = _weight_of(call)
            total.update(weight)
            call.task.add_done_callback(lambda _: total.subtract(weight))
        return _is_heavy(total)


def _weight_of(call: Call) -> Counter[str]:
    return Counter(bytes=len(call.request.body), prompts=call.request.prompts)


def _is_heavy(weight: Counter[str]) -> bool:
    return weight["bytes"] > _LIGHT_BYTES or weight["prompts"] > _LIGHT_PROMPTS


def give_heavy_jobs_a_thread(renderer: Any, *, is_one_lane: bool) -> None:
    """One, so that the memory of only one is in use at a time."""
    heavy = ThreadPoolExecutor(renderer.model_config.renderer_num_workers, "heavy-jobs")
    light, weights = renderer._executor.submit, JobWeights()
    inputs: weakref.WeakKeyDictionary[Call, Iterator[int]] = weakref.WeakKeyDictionary()

    def submit(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = current_call.get()
        lane: Callable[..., Future[Any]] = light
        if call and not is_one_lane and weights.is_job_heavy(call):
            lane = heavy.submit
        if (apart := own_lane.get()) and not (call and _is_heavy(_weight_of(call))):
            lane = apart.submit
        if call and call.request.prompts > 1 and renderer.model_config.runner_type == "pooling":
            # Those routes send each input here once, in order.
            work = functools.partial(
                _naming, next(inputs.setdefault(call, itertools.count())), work
            )
        return lane(contextvars.copy_context().run, work, *args, **kwargs)

    renderer._executor.submit = submit


def _naming(index: int, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return work(*args, **kwargs)
    except VLLMClientError as error:
        name_the_prompt(error, index)
        raise


def bound_tokenizing(renderer: Any, limits: JobLimits) -> None:
    tokenize = renderer._tokenize_prompt
    most = limits.characters_for(renderer.model_config.max_model_len)

    def bounded(prompt: Any, params: Any) -> Any:
        text, wanted = prompt["prompt"], params.max_input_tokens
        if params.truncate_prompt_tokens is not None and len(text) > most:
            side = params.truncation_side or renderer.tokenizer.truncation_side
            prompt["prompt"] = text[-most:] if side == "left" else text[:most]
        elif len(text) > most:
            raise exceeded(f"A prompt has {len(text):,} characters", most, "MAX_PROMPT_CHARACTERS")
        elif params.truncate_prompt_tokens is None and wanted:
            _count_in_pieces(renderer.tokenizer, text, wanted)
        return tokenize(prompt, params)

    async def tokenize_prompts(prompts: Sequence[Any], params: Any) -> list[Any]:
        """A few at a time, so that heavy jobs take turns, and a bad prompt can be named."""
        done: list[Any] = []
        for start in range(0, len(prompts), _AT_A_TIME):
            few = (renderer.tokenize_prompt_async(p, params) for p in prompts[start:][:_AT_A_TIME])
            for result in await asyncio.gather(*few, return_exceptions=True):
                if isinstance(result, WorkerError):
                    refuse(result.about(f"Prompt {len(done)}") if len(prompts) > 1 else result)
                if isinstance(result, VLLMClientError) and len(prompts) > 1:
                    name_the_prompt(result, len(done))
                if isinstance(result, BaseException):
                    raise result
                done.append(result)
        return done

    renderer._tokenize_prompt = bounded
    renderer._tokenize_prompt_async = make_async(bounded, executor=renderer._executor)
    renderer.tokenize_prompts_async = tokenize_prompts


def _count_in_pieces(tokenizer: Any, text: str, most: int) -> None:
    if len(text) <= max(_PIECE, _CHARACTERS_A_TOKEN * most):
        return
    count = 0
    for start in range(0, len(text), _PIECE):
        # A cut can add a token or two.
        count += len(tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False)) - 8
        if count > most:
            raise VLLMValidationError(
                f"This model's maximum context length is {most} tokens, and the prompt has more."
            )
