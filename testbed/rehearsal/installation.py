"""An official vLLM wheel with what the image adds to it, in an environment beside `.venv`."""

import functools
import hashlib
import json
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

from builder.check_vllm import locked_versions
from builder.environment import ROOT, lock_path, pinned_uv
from builder.tools import python_of
from vllm_worker.engine.kernels.baking import LIST as COMMON_KERNELS
from vllm_worker.image.steps import missing_from
from vllm_worker.vllm_facts.images import base_image

PINNED = locked_versions()["vllm"]


@dataclass(frozen=True)
class Installation:
    version: str

    @property
    def folder(self) -> Path:
        return ROOT / ".venv-gpu" / self.version

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def packages(self) -> Path:
        return next(self.folder.glob("lib/python3.*/site-packages"))


@functools.cache
def install(version: str) -> Installation:
    installation = Installation(version)
    stamp = installation.folder / ".stamp"
    digest = _digest_of_inputs()
    if not stamp.is_file() or stamp.read_text() != digest:
        _build(installation)
        stamp.write_text(digest)
    return installation


def _digest_of_inputs() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    locks = [lock_path(name).read_text() for name in ("gpu", "image")]
    locks.append(COMMON_KERNELS.read_text())
    return hashlib.sha256(json.dumps([str(ROOT), project, locks]).encode()).hexdigest()


def _base_python(version: str) -> Path:
    """The pinned release runs on this Python, and any other on the Python of its own image."""
    if version == PINNED:
        return Path(sys.executable)
    return python_of(base_image(version).python)


def _build(installation: Installation) -> None:
    def uv(*words: object, stdin: str = "") -> str:
        command = [str(word) for word in (pinned_uv(), *words)]
        return subprocess.check_output(command, cwd=ROOT, input=stdin, text=True)

    python = _base_python(installation.version)
    uv("venv", "--quiet", "--allow-existing", "--python", python, installation.folder)
    target = ("--python", installation.python)
    add = ("pip", "install", "--quiet", *target)
    if installation.version == PINNED:
        uv(*add, "--no-deps", "--require-hashes", "-r", lock_path("gpu"))
    else:
        uv(*add, f"vllm=={installation.version}", "setuptools>=77")
    base = {
        p["name"]: p["version"]
        for p in json.loads(uv("pip", "list", "-q", *target, "--format=json"))
    }
    missing = missing_from(base, lock_path("image").read_text())
    uv(*add, "--no-deps", "--require-hashes", "-r", "-", stdin="\n".join(missing))
    uv(*add, "--no-deps", "--no-build-isolation", "--editable", ROOT)
    # As in the image, so that no start pays for writing bytecode. A few files never compile.
    compile_all = [installation.python, "-m", "compileall", "-qq", "-j0", installation.packages]
    subprocess.run(compile_all, check=False)
    subprocess.run([installation.python, "-m", "vllm_worker.vllm_facts.facts"], check=True)
    # Of what the image bakes, all but the inspection of every architecture, which takes minutes.
    bake = "from vllm_worker.engine.prepare import *; save_index(BAKED); bake_common_kernels()"
    subprocess.run([installation.python, "-c", bake], check=True)
