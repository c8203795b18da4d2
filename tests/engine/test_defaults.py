import pytest

from vllm_worker.engine.defaults import (
    cpu_dtype,
    graphs_for,
    media_cache_for,
    sequences_for,
    with_defaults,
)


def test_a_gpu_keeps_vllms_defaults_but_fits_the_context():
    assert with_defaults({}, on_cpu=False) == {"max_model_len": -1, "scheduling_policy": "priority"}


def test_a_cpu_is_eager_with_a_bounded_cache():
    flags = with_defaults({}, on_cpu=True)
    assert (flags["enforce_eager"], flags["kv_cache_memory_bytes"]) == (True, 2 * 2**30)


def test_no_default_overrides_the_owner():
    flags = {"enforce_eager": False, "max_model_len": 64, "gpu_memory_utilization": 0.5}
    flags["scheduling_policy"] = "fcfs"
    assert with_defaults(flags, on_cpu=True) == flags


def test_a_block_size_that_a_cpu_cannot_run_is_dropped_there_only():
    assert "block_size" not in with_defaults({"block_size": 16}, on_cpu=True)
    assert with_defaults({"block_size": 64}, on_cpu=True)["block_size"] == 64
    assert with_defaults({"block_size": 16}, on_cpu=False)["block_size"] == 16


@pytest.mark.parametrize(
    ("jobs", "sequences"), [(1, 42), (30, 66), (100, 170), (300, 370), (5000, 1024)]
)
def test_sequences_follow_the_jobs_with_some_to_spare(jobs, sequences):
    assert sequences_for(jobs, {}) == {"max_num_seqs": sequences}


def test_sequences_never_conflict_with_the_owners_other_flags():
    assert sequences_for(30, {"max_num_batched_tokens": 48}) == {"max_num_seqs": 48}
    assert sequences_for(30, {"nnodes": 2}) == {}
    assert sequences_for(30, {"performance_mode": "throughput"}) == {}


@pytest.mark.parametrize(
    ("cpu", "stored", "chosen"),
    [
        ("avx2", "bfloat16", "float32"),
        ("avx2 avx512_bf16", "bfloat16", "bfloat16"),
        ("avx2 avx512_bf16", "float16", "float32"),
    ],
)
def test_bfloat16_is_used_only_where_it_is_native_and_loses_nothing(cpu, stored, chosen):
    assert cpu_dtype(f"flags : {cpu}", {"torch_dtype": stored}) == chosen


def test_graphs_cover_every_decoding_batch_and_leave_the_owners_choice_alone():
    [sizes] = graphs_for({"max_num_seqs": 64}, {}).values()
    assert sizes == [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 128]
    assert graphs_for({"max_num_seqs": 64}, {"speculative_config": {}}) == {}
    assert graphs_for({"max_num_seqs": 64, "enforce_eager": True}, {}) == {}


@pytest.mark.parametrize(("gigabytes", "cache"), [(5, 0.31), (32, 2), (64, None), (500, None)])
def test_the_media_cache_takes_a_small_share_of_the_containers_memory(gigabytes, cache):
    assert media_cache_for(gigabytes * 2**30).get("mm_processor_cache_gb") == cache
