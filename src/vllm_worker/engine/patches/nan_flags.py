"""Has vLLM's runners flag each request whose logits are NaN, beside the token that they sample.

vLLM has this as a diagnostic. Its variable is part of the compile cache's key, its kernel must be
compiled, and under speculation it blames the wrong request, so those three parts are ours.
"""

import functools
import math
from typing import Any

from vllm_worker.engine.patches.import_hooks import patch_module

# Sent in the place of a count. What a skipped kernel leaves in a buffer is not mistaken for it.
_FLAG = 1_000_003


def is_flagged(count: int) -> bool:
    return count > 0 and count % _FLAG == 0  # ranks that share the sampling add up rows


def flag_rows(logits: Any) -> Any:
    """One pass, left on the device. A row's maximum is NaN if any of it is; +inf gives NaN next."""
    return (logits.amax(dim=-1) < math.inf).logical_not_() * _FLAG


@functools.cache
def install() -> None:
    patch_module("vllm.envs", _switch_on)
    patch_module("vllm.v1.worker.gpu_model_runner", _flag_in_first_runner)
    patch_module("vllm.v1.worker.gpu.sample.sampler", _flag_without_compiling)
    patch_module("vllm.v1.worker.gpu.spec_decode.rejection_sampler", _flag_without_compiling)
    patch_module("vllm.v1.worker.gpu.model_runner", _flag_by_request)


def _switch_on(envs: Any) -> None:
    envs.VLLM_COMPUTE_NANS_IN_LOGITS = True


def _flag_without_compiling(module: Any) -> None:
    module.get_num_nans = flag_rows


def _flag_by_request(module: Any) -> None:
    """Of a request's rows under speculation, only the first is sure to follow accepted tokens."""
    sample = module.GPUModelRunner.sample

    @functools.wraps(sample)
    def sample_and_flag(runner: Any, states: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        result = sample(runner, states, batch, *args, **kwargs)
        flags = result[0].num_nans
        if flags is not None and len(flags) > batch.num_reqs:
            result[0].num_nans = flags.index_select(0, batch.cu_num_logits[: batch.num_reqs])
        return result

    module.GPUModelRunner.sample = sample_and_flag


def _flag_in_first_runner(module: Any) -> None:
    """It would count after sampling, which changes the logits in place."""
    sample = module.GPUModelRunner._sample
    latest = None

    @functools.wraps(sample)
    def flag_and_sample(runner: Any, logits: Any, speculation: Any, *args: Any) -> Any:
        nonlocal latest
        latest = None if logits is None else flag_rows(logits)
        if latest is not None and speculation is not None:
            first_rows = speculation.cu_num_sampled_tokens.roll(1)
            first_rows[:1].zero_()
            latest = latest.index_select(0, first_rows)
        return sample(runner, logits, speculation, *args)

    module.GPUModelRunner._sample = flag_and_sample
    module.count_nans_per_row = lambda logits: latest
