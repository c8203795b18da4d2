"""Starts a worker whose last shard arrives only after its engine has been built."""

import threading
from pathlib import Path

from testbed.harness import START_TIMEOUT, Endpoint
from testbed.made_up_models import REPO
from testbed.sources import Hub

JOB = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0, "logprobs": 3}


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


def logprobs_of_an_early_start(folder, **variables):
    with Hub() as hub:
        container, release = publish(hub, folder)
        with Endpoint(**container, **variables) as early:
            try:
                early.wait_log("Initializing model took", START_TIMEOUT)
            finally:
                release.set()
            found = logprobs(early)
            assert "vLLM failed to start" not in early.log
    return found
