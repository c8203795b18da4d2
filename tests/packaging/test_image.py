"""One replayed build of the Dockerfile, with a private model baked in."""

import json
import secrets
import subprocess
import sysconfig
from dataclasses import dataclass
from importlib.util import cache_from_source
from pathlib import Path

import pytest

from builder.environment import lock_path
from testbed.made_up_models import tiny_model, without
from testbed.real_models import model_files
from testbed.sources import Hub
from tests.packaging.replay import Image, base_image, can_mount
from tests.packaging.support import copy_project, locked_versions
from tests.support import needs_tool
from vllm_worker.store import BAKED_ROOT

pytestmark = pytest.mark.engine

REPO, BROKEN_REPO = "private/model", "private/broken"
TOKEN = f"hf_{secrets.token_hex(17)}"
# What this environment has and vLLM's image may lack.
NOT_IN_BASE = ("vllm-worker", "runpod", "aiohttp-retry", "backoff", "tqdm-loggable")
PACKAGES = Path(sysconfig.get_path("purelib"))
UNCOMPILED = PACKAGES / "vllm" / "sampling_params.py"
OWN_HANDLER = """async def handler(job):
    return {"edited": await vllm_worker.generate(job["input"])}
"""


@dataclass
class Build:
    image: Image
    hub: Hub
    before: dict[str, str]
    after: dict[str, str]
    compiled: bool


def versions_in(image: Image) -> dict[str, str]:
    names = (path.stem for path in image.path(PACKAGES).glob("*.dist-info"))
    return dict(name.lower().rsplit("-", 1) for name in names)


def refuse_without_token(request) -> bool:
    return request.headers["Authorization"] != f"Bearer {TOKEN}" and request.reply(401)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    needs_tool(can_mount(), "root, with unshare, nsenter and chroot, to stand in for Docker")
    context = copy_project(tmp_path_factory.mktemp("context") / "project")
    handler = context / "handler.py"
    handler.write_text(handler.read_text().replace("handler = vllm_worker.handler", OWN_HANDLER))
    with Hub() as hub, base_image(tmp_path_factory.mktemp("image")) as image:
        hub.publish(REPO, model_files(), branch="v1")
        hub.intercept = refuse_without_token
        image.run("python3", "-m", "ensurepip")
        image.run("python3", "-m", "pip", "uninstall", "--yes", *NOT_IN_BASE)
        bytecode = image.path(cache_from_source(UNCOMPILED))
        bytecode.unlink(missing_ok=True)
        before = versions_in(image)
        arguments = {"MODEL_NAME": REPO, "MODEL_REVISION": "v1", "WITH_RAY": "true"}
        image.build(context, arguments, {"HF_TOKEN": f"{TOKEN}\n"}, HF_ENDPOINT=hub.url)
        yield Build(image, hub, before, versions_in(image), bytecode.exists())


def test_the_build_adds_packages_and_changes_none(build):
    assert "runpod" not in build.before
    assert build.before.items() < build.after.items()
    assert build.after["runpod"] == locked_versions(lock_path("image"))["runpod"]
    assert build.after["ray"] in build.image.run("ray", "--version")
    assert build.compiled


def test_the_token_fetches_the_model_and_is_in_no_layer(build):
    assert build.hub.downloads["model.safetensors"] == 17  # each 16 MB piece once
    assert TOKEN not in json.dumps(build.image.env)

    def files_with(text):
        search = ["grep", "-rlF", "--devices=skip", text, f"{build.image.layers}/"]
        return subprocess.run(search, capture_output=True, text=True).stdout

    assert str(BAKED_ROOT) in files_with('"LlamaForCausalLM"')
    assert files_with(TOKEN) == ""


def test_a_model_that_cannot_start_fails_the_build(build):
    build.hub.publish(BROKEN_REPO, without(tiny_model(), "tokenizer.json"), branch="v1")
    variables = {"MODEL_NAME": BROKEN_REPO, "HF_ENDPOINT": build.hub.url, "HF_TOKEN": TOKEN}
    with pytest.raises(AssertionError, match=r"(?s)model_incomplete: .*tokenizer\.json is missing"):
        build.image.run("python3", "-m", "builder.image", "bake", **variables)


def test_the_baked_model_starts_offline_beside_an_empty_read_only_volume(build):
    greedy = {"temperature": 0, "max_tokens": 8}
    job = {"prompt": "The capital of France is", "sampling_params": greedy}
    output = build.image.start_offline(
        "--test_input", json.dumps({"input": job}), volume=build.image.env["BASE_PATH"]
    )
    assert '"status": "COMPLETED"' in output
    assert "Paris" in output
    assert '"edited": {' in output
    assert f'"model": "{REPO}"' in output
