"""Makes vLLM's model runners flag each request whose logits are NaN, beside its sampled token.

vLLM has such a diagnostic, and we change three things about it. We turn it on without its
environment variable, which is part of the compile cache's key. We use no kernel that would have to
be compiled. And under speculative decoding we blame the right request, which vLLM does not.

vLLM has two model runners until 0.33, which this package calls the first and the second.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.protocols import InputBatch, SamplerOutput, Speculation

if TYPE_CHECKING:
    from torch import Tensor

# Sent in the place of a count. What a skipped kernel leaves in a buffer is not mistaken for it.
_FLAG = 1_000_003

Sample = Callable[..., Sequence[SamplerOutput]]


def is_flagged(count: int) -> bool:
    return count > 0 and count % _FLAG == 0  # ranks that share the sampling add up rows


def flag_rows(logits: "Tensor") -> "Tensor":
    """A row's maximum is NaN if any of its logits is. +inf is flagged too: it gives NaN next."""
    return (logits.amax(dim=-1) < math.inf).logical_not_() * _FLAG


def install() -> None:
    first_runner = FirstRunnerFlags()
    makers: dict[str, Callable[..., object]] = {
        "VLLM_COMPUTE_NANS_IN_LOGITS": lambda _: True,
        "get_num_nans": lambda _: flag_rows,
        "GPUModelRunner.sample": flagging_by_request,
        "GPUModelRunner._sample": first_runner.flagging_before,
        "count_nans_per_row": lambda _: first_runner.latest,
    }
    replace("nan_flags", makers, at_import=True)


def flagging_by_request(sample: Sample) -> Sample:
    """Of a request's rows under speculation, only the first is sure to follow accepted tokens."""

    @functools.wraps(sample)
    def sample_and_flag(
        runner: object, states: "Tensor", batch: InputBatch, *args: object, **kwargs: object
    ) -> Sequence[SamplerOutput]:
        result = sample(runner, states, batch, *args, **kwargs)
        flags = result[0].num_nans
        if flags is not None and len(flags) > batch.num_reqs:
            result[0].num_nans = flags.index_select(0, batch.cu_num_logits[: batch.num_reqs])
        return result

    return sample_and_flag


class FirstRunnerFlags:
    """The first runner counts after sampling, which changes the logits in place. We flag before."""

    _flags: "Tensor | None" = None

    def flagging_before(self, sample: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(sample)
        def flag_and_sample(
            runner: object, logits: "Tensor | None", speculation: Speculation | None, *args: object
        ) -> object:
            self._flags = None if logits is None else flag_rows(logits)
            if self._flags is not None and speculation is not None:
                first_rows = speculation.cu_num_sampled_tokens.roll(1)
                first_rows[:1].zero_()
                self._flags = self._flags.index_select(0, first_rows)
            return sample(runner, logits, speculation, *args)

        return flag_and_sample

    def latest(self, logits: "Tensor") -> "Tensor | None":
        return self._flags
