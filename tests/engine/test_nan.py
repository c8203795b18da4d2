"""What a CPU's engine cannot show: the GPU's runner, speculation, and the compile cache's key."""

import math
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from vllm_worker.engine.patches import nan_flags, replacing
from vllm_worker.engine.patches.table import PATCHES

# Three requests. The first two have two drafted tokens each, and the second is NaN throughout.
ROWS = [[0, 1], [0, 1], [math.nan, 1], *[[math.nan, math.nan]] * 3, [0, -math.inf]]


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


def flagged(counts):
    return [nan_flags.is_flagged(count) for count in counts.tolist()]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("value", "expected"), [(math.nan, True), (math.inf, True), (-math.inf, False), (6e4, False)]
)
def test_one_bad_logit_flags_its_row_alone(torch, dtype, value, expected):
    logits = torch.zeros(3, 1000, dtype=getattr(torch, dtype))
    logits[1, 777] = value
    logits[2] = -math.inf  # as a grammar with no way on leaves it, which has its own error
    assert flagged(nan_flags.flag_rows(logits)) == [False, expected, False]


def test_what_a_skipped_kernel_leaves_is_no_flag():
    assert not any(map(nan_flags.is_flagged, (-1, 0, 1, 7, 2**31 - 1)))


def test_under_speculation_the_gpus_runner_blames_the_right_request(torch):
    class GPUModelRunner:
        def sample(self, states, batch, grammar):
            return SimpleNamespace(num_nans=nan_flags.flag_rows(states)), None, None

    GPUModelRunner.sample = nan_flags.flagging_by_request(GPUModelRunner.sample)
    batch = SimpleNamespace(num_reqs=3, cu_num_logits=torch.tensor([0, 3, 6, 7], dtype=torch.int32))
    output = GPUModelRunner().sample(torch.tensor(ROWS), batch, None)[0]
    assert flagged(output.num_nans) == [False, True, False]


def test_so_does_the_first_runner_whatever_sampling_does_to_the_logits(torch):
    from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

    class GPUModelRunner:
        def _sample(self, logits, speculation):
            logits.zero_()

    flags, logits = nan_flags.FirstRunnerFlags(), torch.tensor(ROWS)
    GPUModelRunner._sample = flags.flagging_before(GPUModelRunner._sample)
    speculation = SpecDecodeMetadata.make_dummy([[5, 6], [7, 8], []], torch.device("cpu"))
    GPUModelRunner()._sample(logits, speculation)
    assert flagged(flags.latest(logits)) == [False, True, False]


def test_the_compile_caches_key_stays(monkeypatch):
    from vllm import envs

    switch = replace(PATCHES["nan_flags"], names=PATCHES["nan_flags"].names[:1])
    monkeypatch.setitem(PATCHES, "nan_flags", switch)
    with replacing.replace("nan_flags", {"VLLM_COMPUTE_NANS_IN_LOGITS": lambda _: True}):
        assert envs.VLLM_COMPUTE_NANS_IN_LOGITS
        assert envs.compile_factors()["VLLM_COMPUTE_NANS_IN_LOGITS"] is False


def test_an_embedding_of_nan_fails_its_request_alone(torch):
    from vllm.v1.engine import EngineCoreOutput

    from vllm_worker.engine.front.nan_watch import watch_for_nan

    llm = mock.Mock(model_config=SimpleNamespace(dtype=torch.bfloat16))
    process, queue = llm.output_processor.process_outputs, mock.Mock()
    llm.output_processor.request_states = {"spoilt": SimpleNamespace(queue=queue)}
    watch_for_nan(llm)
    vectors = {"sound": [0.0, 1.0], "spoilt": [0.0, math.nan], "aborted": [math.nan]}
    llm.output_processor.process_outputs(
        [EngineCoreOutput(name, [], pooling_output=torch.tensor(v)) for name, v in vectors.items()]
    )
    # The others keep their places under no id: vLLM finds an output's logprobs by its position.
    assert [output.request_id for output in process.call_args.args[0]] == ["sound", "", ""]
    (error,) = queue.put.call_args.args
    assert error.code == "not_a_number"
    assert "DTYPE=bfloat16" in error.message
