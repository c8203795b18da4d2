"""Gives large jobs a thread of their own to tokenise in, so that they hold up no small job.

vLLM has one thread that renders and tokenises for all jobs.
"""

import contextvars
import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from vllm.exceptions import VLLMClientError

from vllm_worker.engine.call import Call, current_call
from vllm_worker.engine.front.protocols import Renderer
from vllm_worker.engine.front.refusals import name_the_prompt
from vllm_worker.engine.patches.replacing import replace

_LIGHT_BYTES, _LIGHT_PROMPTS = 32_000, 16

_Submit = Callable[..., Future[object]]

# Set for work that is small but may still be slow, which then runs in this other pool.
separate_pool: contextvars.ContextVar[ThreadPoolExecutor | None] = contextvars.ContextVar(
    "separate_pool", default=None
)


class JobWeights:
    """The weight of a job is the bytes and prompts of all its unfinished calls together."""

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


def give_heavy_jobs_a_thread(renderer: Renderer) -> None:
    """All heavy jobs share that thread, so only one of them uses memory for this at a time."""
    model = renderer.model_config
    is_pooling = model.runner_type == "pooling"
    # Such a model processes its images in vLLM's thread too, with a cache that allows no second.
    has_one_thread = is_pooling and model.is_multimodal_model
    heavy, weights = ThreadPoolExecutor(model.renderer_num_workers, "heavy-jobs"), JobWeights()
    inputs: weakref.WeakKeyDictionary[Call, Iterator[int]] = weakref.WeakKeyDictionary()

    def submit(
        light: _Submit, work: Callable[..., object], /, *args: object, **kwargs: object
    ) -> Future[object]:
        call, separate = current_call.get(), separate_pool.get()
        chosen = light
        if call and not has_one_thread and weights.is_job_heavy(call):
            chosen = heavy.submit
        if separate and not (call and _is_heavy(_weight_of(call))):
            chosen = separate.submit
        if call and call.request.prompts > 1 and is_pooling:
            # The pooling routes submit each input once, in order.
            index = next(inputs.setdefault(call, itertools.count()))
            work = functools.partial(_naming_the_prompt, index, work)
        return chosen(contextvars.copy_context().run, work, *args, **kwargs)

    replace(
        "tokenizer_threads",
        {"BaseRenderer._executor.submit": lambda light: functools.partial(submit, light)},
        on={"BaseRenderer": renderer},
    )


def _naming_the_prompt(
    index: int, work: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    try:
        return work(*args, **kwargs)
    except VLLMClientError as error:
        name_the_prompt(error, index)
        raise
