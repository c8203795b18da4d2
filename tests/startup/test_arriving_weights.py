"""An engine that is built while its weights arrive gives what a plain load gives."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from testbed.harness import HANDLER, ROOT, START_TIMEOUT, Endpoint, error_of, wait_for
from testbed.made_up_models import REPO
from testbed.real_models import write_small_model
from testbed.sources import Hub
from tests.support import Process, has_awq_kernel

pytestmark = pytest.mark.engine

JOB = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0, "logprobs": 3}
LOADING = "Loading safetensors checkpoint shards"
TWO_DEVICES = {
    "TENSOR_PARALLEL_SIZE": "2",
    "KV_CACHE_MEMORY_BYTES": str(2**27),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def publish(hub, folder):
    """Returns the variables of a new container, and what lets the last shard's data go."""
    files = {path.name: path for path in Path(folder).iterdir()}
    hub.publish(REPO, files)
    last, release = max(name for name in files if name.endswith("safetensors")), threading.Event()

    def hold(request):
        is_header = request.headers.get("Range", "").endswith(f"-{2**17 - 1}")
        return request.path.endswith(last) and not is_header and not release.wait(START_TIMEOUT)

    hub.intercept = hold
    disk = {"LOCAL_CACHE_DIR": f"{folder}-disk", "HF_HOME": None, "HF_HUB_CACHE": None}
    return {"MODEL_NAME": REPO, "HF_ENDPOINT": hub.url, **disk}, release


def logprobs(endpoint):
    [output] = endpoint.runsync(JOB, START_TIMEOUT)["output"]
    return output["choices"][0]["logprobs"]["top_logprobs"]


@pytest.mark.parametrize("kind", ["tied", "awq" if has_awq_kernel() else "untied", "parallel"])
def test_logprobs_equal_those_of_a_plain_load(tmp_path, kind):
    folder = tmp_path / "model"
    shards = 1 if kind == "awq" else 3
    write_small_model(folder, shards=shards, tie_word_embeddings=kind == "tied")
    variables = TWO_DEVICES if kind == "parallel" else {}
    if kind == "awq":
        subprocess.run([sys.executable, "-m", "testbed.awq", folder], cwd=ROOT, check=True)
        variables = {"DTYPE": "bfloat16"}
    with Endpoint(MODEL_NAME=str(folder), **variables) as plain:
        expected = logprobs(plain)
    with Hub() as hub:
        container, release = publish(hub, folder)
        with Endpoint(**container, **variables) as early:
            try:
                early.wait_log("Initializing model took", START_TIMEOUT)
            finally:
                release.set()
            assert logprobs(early) == expected
            assert "vLLM failed to start" not in early.log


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
