"""An engine that is built while its weights arrive gives what a plain load gives.

The case with two ranks is in tests/features/test_adapters.py, which has such a worker.
"""

import json

import pytest

from testbed.harness import HANDLER, START_TIMEOUT, Endpoint, error_of, wait_for
from testbed.real_models import write_small_model
from testbed.sources import Hub
from tests.startup.arriving_weights import logprobs, logprobs_of_an_early_start, publish
from tests.support import Process, has_awq_kernel

pytestmark = pytest.mark.engine

LOADING = "Loading safetensors checkpoint shards"


def test_a_model_with_a_tied_head_gives_the_logprobs_of_a_plain_load(small_worker, tmp_path):
    write_small_model(tmp_path / "model", shards=3, tie_word_embeddings=True)
    assert logprobs_of_an_early_start(tmp_path / "model") == logprobs(small_worker)


@pytest.mark.parametrize("kind", ["awq" if has_awq_kernel() else "untied"])
def test_a_model_with_its_own_head_gives_the_logprobs_of_a_plain_load(tmp_path, kind):
    from testbed.awq import quantise

    folder = tmp_path / "model"
    write_small_model(folder, shards=1 if kind == "awq" else 3, tie_word_embeddings=False)
    variables = {}
    if kind == "awq":
        quantise(folder)
        variables = {"DTYPE": "bfloat16"}
    with Endpoint(MODEL_NAME=str(folder), **variables) as plain:
        expected = logprobs(plain)
    assert logprobs_of_an_early_start(folder, **variables) == expected


def test_a_corrupt_shard_ends_the_start_with_the_downloads_own_error(tmp_path):
    write_small_model(folder := tmp_path / "model", shards=3)
    with Hub() as hub:
        container, release = publish(hub, folder)
        with max(folder.glob("*.safetensors")).open("r+b") as shard:
            shard.seek(-4, 2)
            shard.write(b"oops")
        with Process([*HANDLER, "--test_input"], **container) as run:
            try:
                wait_for(lambda: LOADING in run.stderr, START_TIMEOUT)
            finally:
                release.set()
            assert run.wait() == 1
            assert error_of(json.loads(run.stdout))["code"] == "download_corrupt"
            assert run.survivors() == []
