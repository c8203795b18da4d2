import pytest

from vllm_worker.engine.defaults import cpu_dtype, memory_savings, with_defaults


def test_a_gpu_keeps_vllms_defaults_but_fits_the_context():
    assert with_defaults({}, on_cpu=False) == {"max_model_len": -1}


def test_a_cpu_is_eager_with_a_bounded_cache():
    flags = with_defaults({}, on_cpu=True)
    assert (flags["enforce_eager"], flags["kv_cache_memory_bytes"]) == (True, 2 * 2**30)


def test_no_default_overrides_the_owner():
    flags = {"enforce_eager": False, "max_model_len": 64, "gpu_memory_utilization": 0.5}
    assert with_defaults(flags, on_cpu=True) == flags


def test_a_block_size_that_a_cpu_cannot_run_is_dropped_there_only():
    assert "block_size" not in with_defaults({"block_size": 16}, on_cpu=True)
    assert with_defaults({"block_size": 64}, on_cpu=True)["block_size"] == 64
    assert with_defaults({"block_size": 16}, on_cpu=False)["block_size"] == 16


def test_each_memory_failure_gives_up_one_more_unset_flag():
    assert memory_savings({}, 0) == {}
    assert memory_savings({}, 1) == {"max_num_seqs": 32}
    assert memory_savings({"max_num_seqs": 256}, 2) == {"enforce_eager": True}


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
