"""Fails each request whose numbers are NaN, and tries one of our own before the first job."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams

from vllm_worker.codes import Code
from vllm_worker.engine.patches.nan_flags import is_flagged
from vllm_worker.errors import Blame, WorkerError

logger = logging.getLogger(__name__)

_PROBE_TEXT = "Hello, world."
_PROBE_ID = "start-up-probe"
_POOLING_TASKS = ("embed", "classify", "token_embed", "token_classify")


def has_real_weights(llm: Any) -> bool:
    return str(llm.vllm_config.load_config.load_format) != "dummy"


def watch_for_nan(llm: Any) -> None:
    """vLLM then aborts such a request, and raises an error that `nan_behind` finds ours in."""
    processor = llm.output_processor
    process = processor.process_outputs

    def process_all_but_nan(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        sound = []
        for output in outputs:
            if not _holds_nan(output):
                sound.append(output)
            elif state := processor.request_states.get(output.request_id):
                state.queue.put(_not_a_number(llm, "for this job", Blame.REQUEST, status=500))
        return process(sound, *args, **kwargs)

    processor.process_outputs = process_all_but_nan


def _holds_nan(output: Any) -> bool:
    if output.pooling_output is not None:
        return bool(output.pooling_output.isnan().any())
    if (of_prompt := output.new_prompt_logprobs_tensors) and of_prompt.logprobs.isnan().any():
        return True
    return is_flagged(output.num_nans_in_logits)


def nan_behind(error: BaseException) -> WorkerError | None:
    cause = error.__cause__
    return cause if isinstance(cause, WorkerError) and cause.code == Code.NOT_A_NUMBER else None


def _not_a_number(llm: Any, when: str, blame: Blame, status: int | None = None) -> WorkerError:
    dtype = str(llm.model_config.dtype).removeprefix("torch.")
    if dtype == "float16":
        hint = "Set DTYPE=bfloat16, or float32 on a GPU without it: float16 overflows at 65,504."
    else:
        hint = "This DTYPE seldom overflows, so check the weights and any adapter for NaN, "
        hint += "and try without QUANTIZATION and KV_CACHE_DTYPE."
    message = f"The model computed NaN (not a number) {when}, with DTYPE={dtype}."
    return WorkerError(Code.NOT_A_NUMBER, message, hint, blame, status)


async def send_probe(llm: Any, tasks: Sequence[str]) -> Any:
    """One step on a few tokens. Returns what `check_probe` waits for, if there is anything."""
    params = _probe_params(llm, tasks)
    if params is None:
        return None
    try:
        tokens = llm.renderer.tokenizer.encode(_PROBE_TEXT)
        prompt = {"type": "token", "prompt_token_ids": tokens}
        return await llm.add_request(_PROBE_ID, prompt, params)
    except Exception as error:  # an odd model that takes no such prompt may still serve its own
        logger.info("the model is not probed: %s", error)
        return None


def _probe_params(llm: Any, tasks: Sequence[str]) -> Any:
    config = llm.vllm_config
    takes_text = llm.renderer.tokenizer is not None and not config.model_config.is_encoder_decoder
    is_half_an_engine = config.kv_transfer_config or config.ec_transfer_config
    if not takes_text or is_half_an_engine or "realtime" in tasks:
        return None
    if "generate" in tasks:
        return SamplingParams(max_tokens=1, temperature=0, detokenize=False)
    return next((PoolingParams(task=task) for task in _POOLING_TASKS if task in tasks), None)


async def check_probe(llm: Any, replies: Any) -> None:
    if replies is None:
        return
    with contextlib.closing(replies):
        try:
            await replies.get()
        except WorkerError:
            llm.shutdown()  # killed instead, it would log a crash that hides the cause
            raise _not_a_number(llm, "on a plain first prompt", Blame.DEPLOYMENT) from None
