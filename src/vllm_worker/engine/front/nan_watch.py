"""Fails each request for which the model computes NaN, and sends a probe before the first job."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence

from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput

from vllm_worker.codes import Code
from vllm_worker.engine.front.protocols import CoreOutput, Llm, OutputQueue, Prompt
from vllm_worker.engine.patches.nan_flags import is_flagged
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.errors import Blame, WorkerError

logger = logging.getLogger(__name__)

_PROBE_TEXT = "Hello, world."
_PROBE_ID = "start-up-probe"
_POOLING_TASKS = ("embed", "classify", "token_embed", "token_classify")


def has_real_weights(llm: Llm) -> bool:
    return str(llm.vllm_config.load_config.load_format) != "dummy"


def watch_for_nan(llm: Llm) -> None:
    """vLLM then aborts such a request and raises an error of its own. See `nan_behind`."""
    processor = llm.output_processor

    def unless_nan(output: CoreOutput) -> object:
        if not _holds_nan(output):
            return output
        state = processor.request_states.get(output.request_id)
        if state:
            state.queue.put(_not_a_number(llm, "for this job", Blame.REQUEST, status=500))
        # vLLM skips an output of no known request. This one must keep its place in the list: from
        # 0.36 on, the other requests' logprobs are found by their position.
        return EngineCoreOutput("", [])

    def process_all_but_nan(
        process: Callable[..., object], outputs: list[CoreOutput], *args: object, **kwargs: object
    ) -> object:
        return process([unless_nan(output) for output in outputs], *args, **kwargs)

    def watching(process: Callable[..., object]) -> Callable[..., object]:
        return functools.partial(process_all_but_nan, process)

    replace(
        "nan_watch",
        {"OutputProcessor.process_outputs": watching},
        on={"OutputProcessor": processor},
    )


def _holds_nan(output: CoreOutput) -> bool:
    if output.pooling_output is not None:
        return bool(output.pooling_output.isnan().any())
    of_prompt = output.new_prompt_logprobs_tensors
    if of_prompt and of_prompt.logprobs.isnan().any():
        return True
    return is_flagged(output.num_nans_in_logits)


def nan_behind(error: BaseException) -> WorkerError | None:
    """The error for NaN, if that is what caused this error of vLLM's."""
    cause = error.__cause__
    return cause if isinstance(cause, WorkerError) and cause.code == Code.NOT_A_NUMBER else None


def _not_a_number(llm: Llm, when: str, blame: Blame, status: int | None = None) -> WorkerError:
    dtype = str(llm.model_config.dtype).removeprefix("torch.")
    if dtype == "float16":
        hint = "Set DTYPE=bfloat16, or float32 on a GPU without it: float16 overflows at 65,504."
    else:
        hint = "This DTYPE seldom overflows, so check the weights and any adapter for NaN, "
        hint += "and try without QUANTIZATION and KV_CACHE_DTYPE."
    message = f"The model computed NaN (not a number) {when}, with DTYPE={dtype}."
    return WorkerError(Code.NOT_A_NUMBER, message, hint, blame, status)


async def send_probe(llm: Llm, tasks: Sequence[str]) -> OutputQueue | None:
    """Runs one step on a few tokens. Pass the result to `check_probe`."""
    params = _probe_params(llm, tasks)
    if params is None:
        return None
    try:
        tokens = llm.renderer.tokenizer.encode(_PROBE_TEXT)
        prompt: Prompt = {"type": "token", "prompt_token_ids": tokens}
        return await llm.add_request(_PROBE_ID, prompt, params)
    except Exception as error:  # a model that refuses this prompt may still serve other ones
        logger.info("the model is not probed: %s", error)
        return None


def _probe_params(llm: Llm, tasks: Sequence[str]) -> object:
    config = llm.vllm_config
    takes_text = llm.renderer.tokenizer is not None and not config.model_config.is_encoder_decoder
    is_half_an_engine = config.kv_transfer_config or config.ec_transfer_config
    if not takes_text or is_half_an_engine or "realtime" in tasks:
        return None
    if "generate" in tasks:
        return SamplingParams(max_tokens=1, temperature=0, detokenize=False)
    return next((PoolingParams(task=task) for task in _POOLING_TASKS if task in tasks), None)


async def check_probe(llm: Llm, replies: OutputQueue | None) -> None:
    if replies is None:
        return
    with contextlib.closing(replies):
        try:
            await replies.get()
        except WorkerError:
            llm.shutdown()  # if the engine were killed, it would log a crash that hides the cause
            raise _not_a_number(llm, "on a plain first prompt", Blame.DEPLOYMENT) from None
