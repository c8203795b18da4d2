import json
import math
import subprocess

import pytest

from testbed.harness import worker_environment
from testbed.made_up_models import REPO, tiny_model, write
from testbed.rest_api import KEY, RestApi
from testbed.sources import Hub
from tests.sizing.models import LLAMA_8B, header_of
from tests.support import COMMAND


@pytest.fixture
def sparse_model(tmp_path):
    """Llama 3.1 8B in name and size, on no disk space."""
    files = {n: text for n, text in tiny_model().items() if "safetensors" not in n}
    folder = write(tmp_path / "llama", files | {"config.json": json.dumps(LLAMA_8B).encode()})
    header = header_of(LLAMA_8B)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + 2 * sum(math.prod(t["shape"]) for t in header.values()))
    return str(folder)


@pytest.fixture
def hub():
    with Hub() as hub:
        hub.publish(REPO, tiny_model(shard_size=2**20))
        yield hub


@pytest.fixture
def api():
    with RestApi() as api:
        yield api


@pytest.fixture
def run(api, hub, tmp_path):
    def run(*words, stdin=subprocess.DEVNULL, cwd=None, **variables):
        usual = dict.fromkeys(("MODEL_NAME", "DTYPE", "MAX_MODEL_LEN", "HF_TOKEN"))
        usual |= {"RUNPOD_REST_URL": api.url, "RUNPOD_API_KEY": KEY, "HF_ENDPOINT": hub.url}
        usual |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": None, "NO_PROXY": "127.0.0.1"}
        environ = worker_environment(**usual | variables)
        done = subprocess.run(
            [*COMMAND, *words], env=environ, stdin=stdin, cwd=cwd, capture_output=True, text=True
        )
        done.said = done.stdout + done.stderr
        assert KEY not in done.said
        assert "Traceback" not in done.said, done.said
        return done

    return run
