"""Our Dockerfile and the one that `init` writes, really built. `make image-test` runs these."""

import json
import secrets
import subprocess
import sys

import pytest

from builder.environment import lock_path
from testbed import images
from testbed.harness import Endpoint
from testbed.made_up_models import tiny_model, without
from testbed.own_project import add_own_code
from testbed.real_models import model_files
from testbed.sources import Hub
from tests.client.conftest import api, run  # noqa: F401
from tests.packaging.support import copy_project, locked_versions, output_of
from vllm_worker.emulator import LOOPBACK_ONLY

REPO, BROKEN_REPO = "private/model", "private/broken"
TOKEN = f"hf_{secrets.token_hex(17)}"
SETTINGS = LOOPBACK_ONLY | {"DTYPE": "float32", "MAX_MODEL_LEN": "1024"}
# A container's own network, with loopback only.
_OFFLINE = """import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execv(sys.argv[1], sys.argv[1:])"""
# What RunPod does: it gives the container the variables that lead to its queue.
_AS_A_WORKER = """import os, sys
at = sys.argv.index("run")
names = [name for name in os.environ if name.startswith("RUNPOD_")]
os.execv(sys.argv[1], [*sys.argv[1:at + 1], *(f"--env={n}" for n in names), *sys.argv[at + 1:]])"""


def as_options(variables):
    return tuple(f"--env={name}={value}" for name, value in variables.items())


@pytest.fixture(scope="module")
def hub():
    with Hub() as hub:
        hub.publish(REPO, model_files())
        hub.intercept = lambda request: (
            request.headers["Authorization"] != f"Bearer {TOKEN}" and request.reply(401)
        )
        yield hub


@pytest.fixture(scope="module")
def base():
    images.make_base()
    yield images.Container(images.BASE)
    images.remove_all_but_the_base()


@pytest.fixture(scope="module")
def worker(base, hub, tmp_path_factory):
    """Our image, with Ray and a private model baked in."""
    folder = tmp_path_factory.mktemp("context")
    (folder / "token").write_text(f"{TOKEN}\n")
    options = ("--build-arg", f"MODEL_NAME={REPO}", "--build-arg", "WITH_RAY=true")
    options += ("--secret", f"id=HF_TOKEN,src={folder}/token", f"--env=HF_ENDPOINT={hub.url}")
    images.build(copy_project(folder / "project"), "worker:1", *options)
    return images.Container("worker:1")


def test_the_build_adds_packages_and_changes_none(base, worker):
    assert "runpod" not in base.versions()
    assert base.versions().items() < worker.versions().items()
    assert worker.versions()["runpod"] == locked_versions(lock_path("image"))["runpod"]
    assert worker.versions()["ray"] in output_of(*worker.command("ray", "--version"))


def test_the_token_fetches_the_model_and_is_not_in_the_image(worker, hub):
    assert hub.downloads["model.safetensors"] == 17  # each 16 MB piece once
    assert TOKEN not in json.dumps(worker.env)
    search = ["grep", "-rlF", "--devices=skip", TOKEN, worker.root]
    assert subprocess.run(search, capture_output=True, text=True).stdout == ""


def test_a_model_that_cannot_start_fails_the_build(worker, hub):
    hub.publish(BROKEN_REPO, without(tiny_model(), "tokenizer.json"))
    options = as_options({"MODEL_NAME": BROKEN_REPO, "HF_TOKEN": TOKEN})
    with pytest.raises(AssertionError, match=r"(?s)model_incomplete: .*tokenizer\.json is missing"):
        output_of(
            *worker.command("python3", "-m", "vllm_worker.image.steps", "bake", options=options)
        )


def test_a_folder_on_top_gives_text_with_no_network(run, worker, tmp_path):  # noqa: F811
    folder = tmp_path / "chat"
    run("init", folder, "--base", "worker:1")
    add_own_code(folder)
    images.build(folder, "chat:0")
    chat = images.Container("chat:0")
    assert worker.versions().items() < chat.versions().items()
    assert not (chat.root / "app" / ".env").exists()

    (volume := tmp_path / "volume").mkdir()
    options = (*as_options(SETTINGS), f"--volume={volume}:/runpod-volume:ro")
    job = json.dumps({"input": {"country": "france"}})
    words = chat.command(*chat.start_command, "--test_input", job, options=options)
    assert '"answer": " Paris' in output_of(
        "unshare", "--net", sys.executable, "-c", _OFFLINE, *words
    )


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("requirements.txt", "fastapi>=0.141", r"(?s)fastapi>=0\.141.*\(constraint\) fastapi=="),
        ("handler.py", "import neighbour", "No module named 'neighbour'"),
        ("token.txt", f"hf_{'a' * 34}", "the keys in token.txt"),
    ],
)
def test_a_folder_that_would_not_work_fails_its_build(run, worker, tmp_path, name, text, complaint):  # noqa: F811
    run("init", tmp_path / "chat", "--base", "worker:1")
    (tmp_path / "chat" / name).write_text(text)
    with pytest.raises(AssertionError, match=complaint):
        images.build(tmp_path / "chat", "chat:bad")


def test_the_readmes_four_commands_and_a_rollback(run, api, hub, base, tmp_path):  # noqa: F811
    folder, deploy = tmp_path / "chat", ("deploy", "--file", "endpoint.yaml", "--yes")
    run("init", folder, "--model", REPO)
    add_own_code(folder)
    images.build(folder, "you/chat:1")

    file = folder / "endpoint.yaml"
    first = file.read_text().replace("secrets: []", "secrets: [HF_TOKEN]")
    for text in (first, first.replace("chat:1", "chat:2"), first):
        file.write_text(text)
        done = run(*deploy, cwd=folder, HF_TOKEN=TOKEN)
        assert done.returncode == 0, done.said

    [made] = api.endpoints
    chat = images.Container(made["image"])
    options = as_options(SETTINGS | made["env"] | {"HF_ENDPOINT": hub.url})
    words = chat.command(*chat.start_command, options=options)
    with Endpoint(command=[sys.executable, "-c", _AS_A_WORKER, *words]) as endpoint:
        made["requestUrls"] = {"run": f"{endpoint.url}/run"}
        done = run("check", "chat", "--jobs", folder / "checks.jsonl", "--timeout", "300")
    assert (done.returncode, "Paris" in done.stdout) == (0, True), done.said
