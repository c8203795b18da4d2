import pytest

from vllm_worker.engine.child_faults import Cause
from vllm_worker.engine.faults import explain_start_failure
from vllm_worker.engine.memory import next_savings


def fault(text):
    return explain_start_failure(Cause.of(ValueError(text)))


FULL = fault("CUDA out of memory")


def test_each_memory_failure_gives_up_one_more_unset_flag():
    assert next_savings(FULL, {}, {}) == {"max_num_seqs": 32}
    assert next_savings(FULL, {"max_num_seqs": 64}, {}) == {"max_num_seqs": 32}
    assert next_savings(FULL, {"max_num_seqs": 32}, {}) == {"enforce_eager": True}
    assert next_savings(FULL, {"max_num_seqs": 32, "enforce_eager": True}, {}) == {}


def test_the_owners_flags_stand():
    chosen = {"max_num_seqs": 256}
    assert next_savings(FULL, chosen, chosen) == {"enforce_eager": True}
    chosen |= {"enforce_eager": False}
    assert next_savings(FULL, chosen, chosen) == {}


@pytest.mark.parametrize(("blocks", "sequences"), [(45, 40), (5, 5)])
def test_a_hybrid_model_gets_as_many_sequences_as_it_has_blocks_for(blocks, sequences):
    error = fault(f"max_num_seqs (64) exceeds available Mamba cache blocks ({blocks}).")
    assert f"MAX_NUM_SEQS={blocks} " in error.hint
    assert next_savings(error, {"max_num_seqs": 64}, {}) == {"max_num_seqs": sequences}


@pytest.mark.parametrize(
    "text",
    ["Free memory on startup is less than desired", "Error in memory profiling.", "CUDA error"],
)
def test_nothing_is_given_up_for_a_fault_that_is_not_the_models_size(text):
    assert next_savings(fault(text), {}, {}) == {}
