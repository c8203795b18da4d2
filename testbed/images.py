"""Builds and runs images with buildah, which needs root but no daemon.

vLLM's own image needs a GPU, so a stand-in takes its name: Debian with this environment's packages.
"""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from testbed.harness import ROOT

_FOLDER = ROOT / ".venv-images"
_PACKAGES = "usr/local/lib/python3.11/dist-packages"
# What this environment has and vLLM's image may lack.
_NOT_IN_BASE = ("*vllm_worker*", "runpod*", "aiohttp_retry*", "backoff*", "tqdm_loggable*")
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
_ISOLATION = ("--isolation", "chroot", "--network", "host")
BASE = (
    "docker.io/vllm/vllm-openai:"
    + re.findall(r"VLLM_VERSION=(\S+)", (ROOT / "Dockerfile").read_text())[0]
)


def command(*words: object) -> list[str]:
    storage = ("--root", _FOLDER / "storage", "--runroot", _FOLDER / "run")
    words = (shutil.which("buildah"), *storage, "--storage-driver", "overlay", *words)
    return [str(word) for word in words]


def buildah(*words: object) -> str:
    """Its stdout and stderr together. The command must succeed."""
    done = subprocess.run(
        command(*words), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout.strip()


def _limits() -> list[str]:
    """buildah's own limits may be above the hard ones, which it cannot raise."""
    options = []
    for name, limit in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
        most = resource.getrlimit(limit)[1]
        options += ["--ulimit", f"{name}={most}:{most}"]
    return options


def _policy() -> tuple[str, Path]:
    file = _FOLDER / "policy.json"
    file.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    return "--signature-policy", file


def make_base() -> None:
    """It is kept for later runs. Delete .venv-images to make it anew."""
    _FOLDER.mkdir(exist_ok=True)
    if BASE in buildah("images", "--format", "{{.Name}}:{{.Tag}}"):
        return
    assert sys.version_info[:2] == (3, 11), "the stand-in has Debian's Python 3.11"
    container = buildah("from", *_policy(), "scratch").splitlines()[-1]
    root = Path(buildah("mount", container).splitlines()[-1])
    include = "--include=python3,python3-pip,gcc,libc6-dev,libnuma1,ca-certificates"
    subprocess.run(["debootstrap", "--variant=minbase", include, "bookworm", root], check=True)
    subprocess.run(["cp", "-aT", sysconfig.get_path("purelib"), root / _PACKAGES], check=True)
    for path in [path for name in _NOT_IN_BASE for path in (root / _PACKAGES).glob(name)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copy(_CERTIFICATES, f"{root}{_CERTIFICATES}")
    passed = {n: value for n, value in os.environ.items() if n.startswith("PIP_INDEX")}
    passed |= {"PIP_CERT": _CERTIFICATES, "PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
    options = [word for pair in passed.items() for word in ("--env", "=".join(pair))]
    buildah("config", *options, "--entrypoint", '["vllm", "serve"]', container)
    buildah("commit", *_policy(), "--rm", "--format", "docker", container, BASE)


def build(folder: Path, tag: str, *options: object) -> str:
    usual = ("--pull=never", "--format", "docker", *_policy(), *_ISOLATION, *_limits())
    return buildah("build", *usual, *options, "--tag", tag, folder)


class Container:
    def __init__(self, image: str) -> None:
        self.name = buildah("from", *_policy(), *_limits(), "--pull=never", image).splitlines()[-1]
        self.root = Path(buildah("mount", self.name).splitlines()[-1])
        config = json.loads(buildah("inspect", self.name))["Docker"]["config"]
        self.env = dict(each.split("=", 1) for each in config["Env"])
        self.start_command = [*(config["Entrypoint"] or ()), *(config["Cmd"] or ())]

    def command(self, *words: object, options: tuple = ()) -> list[str]:
        return command("run", *_ISOLATION, *options, self.name, "--", *words)

    def versions(self) -> dict[str, str]:
        names = (path.stem for path in (self.root / _PACKAGES).glob("*.dist-info"))
        return dict(name.lower().rsplit("-", 1) for name in names)


def remove_all_but_the_base() -> None:
    buildah("rm", "--all")
    built = buildah("images", "--format", "{{.Name}}:{{.Tag}}").split()
    for name in (name for name in built if name.startswith("localhost/")):
        buildah("rmi", name)
