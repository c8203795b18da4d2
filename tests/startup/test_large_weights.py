"""Weights that exceed the host's spare memory, on real vLLM."""

import sys

import pytest

from testbed.harness import Endpoint
from testbed.real_models import write_small_model

ON_A_SMALL_HOST = """
import vllm_worker
from vllm_worker.engine.patches.import_hooks import patch_module
from vllm_worker.system import host_memory, read_window

host_memory.memory_limit = lambda: 2**20
read_window._BLOCK_BYTES = 2**16
patch_module("vllm_worker.engine.hooks.large_weights", lambda m: setattr(m, "_LEAST_WIDTH", 2**18))
vllm_worker.start()
"""


def logprobs_of(endpoint):
    body = {"prompt": "One two three", "max_tokens": 4, "temperature": 0, "logprobs": 5}
    reply = endpoint.runsync({"openai_route": "/v1/completions", "openai_input": body})
    return reply["output"][0]["choices"][0]["logprobs"]


@pytest.mark.engine
def test_they_give_the_logprobs_of_a_plain_load(small_worker, tmp_path):
    model = write_small_model(tmp_path / "model", shards=3)
    command = [sys.executable, "-c", ON_A_SMALL_HOST]
    with Endpoint(command=command, MODEL_NAME=model) as endpoint:
        assert logprobs_of(endpoint.wait_ready()) == logprobs_of(small_worker)
        assert "do not fit in spare memory" in endpoint.log
