"""The plan's KV cache against the one that vLLM lays out for each family."""

import json

import pytest

from testbed.rehearsal.families import FAMILIES
from testbed.rehearsal.real_configs import CACHE_SIZES
from vllm_worker.sizing.kv_cache import kv_cache

# Builds each model on the null GPU, and prints what its layers ask of the cache.
_ASK_VLLM = """
import json, os, sys
from vllm import LLM
from vllm.v1.engine import core

def report(config, specs, memory):
    tokens, state = cache_sizes(specs)
    windows = [s.sliding_window for s in specs[0].values() if getattr(s, "sliding_window", None)]
    print("CACHE", json.dumps([tokens, state, max(windows, default=0)]), flush=True)
    os._exit(0)

from vllm.v1.worker.gpu_worker import Worker
Worker.determine_available_memory = lambda self: 2**30
core.get_kv_cache_configs = report
LLM(sys.argv[1], load_format="dummy", enforce_eager=True, kv_cache_dtype=sys.argv[2])
"""


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "auto") for name in FAMILIES), ("llama", "fp8")]
)
def test_the_bytes_of_a_token_and_of_a_state_are_vllms(stage, name, dtype):
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    done = stage.run("-c", CACHE_SIZES + _ASK_VLLM, stage.model(name), dtype, **variables)
    assert "CACHE " in done.stdout, done.stderr[-3000:]
    tokens, state, window = json.loads(done.stdout.partition("CACHE ")[2])
    planned = kv_cache(FAMILIES[name], {"kv_cache_dtype": dtype})
    assert (planned.all_bytes_a_token, planned.state_bytes) == (tokens, state)
    assert (planned.window if planned.windowed_bytes_a_token else 0, planned.doubt) == (
        window,
        None,
    )
