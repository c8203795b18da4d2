"""Logprobs are counted as they come, and vLLM still gets the one output that it asked for."""

import asyncio
from types import SimpleNamespace


def test_choices_that_end_apart_are_counted_step_by_step_and_handed_over_together():
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    from vllm_worker.engine.front.generation import counting_logprobs

    async def send(asked):
        assert asked.output_kind == RequestOutputKind.CUMULATIVE
        for index, length, finished in ((1, 1, False), (1, 3, False), (0, 2, True)):
            choice = SimpleNamespace(index=index, token_ids=[5] * length)
            yield SimpleNamespace(outputs=[choice], finished=finished)

    async def outputs():
        counted = counting_logprobs(send, params, lambda logprobs: spent.append(logprobs))
        return [output async for output in counted]

    params, spent = SamplingParams(n=2, logprobs=4, output_kind=RequestOutputKind.FINAL_ONLY), []
    [output] = asyncio.run(outputs())
    assert [(one.index, len(one.token_ids)) for one in output.outputs] == [(0, 2), (1, 3)]
    assert (spent, params.output_kind) == ([5, 10, 10], RequestOutputKind.FINAL_ONLY)
