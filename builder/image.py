"""The Dockerfile's steps, run on vLLM's image with `python3 -m builder.image <step>`."""

import argparse
import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from builder.environment import ROOT, lock_path, run

RAY_VERSION = "2.60.0"
TOKEN_FILE = Path("/run/secrets/HF_TOKEN")


def installed_versions() -> dict[str, str]:
    # Reversed, so that of two copies the one that Python would import counts.
    distributions = reversed(list(metadata.distributions()))
    return {canonicalize_name(found.name): found.version for found in distributions if found.name}


def missing_from(installed: Mapping[str, str], lock: str) -> list[str]:
    """The lock's entries, with their hashes, for the packages that are not installed."""
    lines = lock.replace("\\\n", " ").splitlines()
    entries = [line for line in lines if line.strip() and not line.lstrip().startswith("#")]
    return [entry for entry in entries if entry.partition("==")[0] not in installed]


def unmet(requirements: Iterable[str], installed: Mapping[str, str]) -> list[str]:
    faults = []
    for requirement in map(Requirement, requirements):
        version = installed.get(canonicalize_name(requirement.name))
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            faults.append(f"{requirement} (found {version or 'none'})")
    return faults


def pins_of(installed: Mapping[str, str]) -> Iterator[str]:
    for name, version in installed.items():
        # Some of the distribution's own packages have versions that pip refuses to read.
        with contextlib.suppress(InvalidVersion):
            yield f"{name}=={Version(version)}"


def _pip_install(*arguments: object) -> None:
    os.environ.update(PIP_BREAK_SYSTEM_PACKAGES="1", PIP_ROOT_USER_ACTION="ignore")
    run(sys.executable, "-m", "pip", "install", "--no-cache-dir", *arguments)


def _write_lines(path: Path, lines: Iterable[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def _folder_of_vllm() -> Path:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        sys.exit(f"{sys.executable} has no vLLM. Fix: set VLLM_VERSION to a tag of vLLM's image.")
    return Path(spec.origin).parent


def add_dependencies(with_ray: bool, scratch: Path) -> None:
    # No resolver is asked: given runpod's FastAPI bound, it would replace the one vLLM needs.
    missing = missing_from(installed_versions(), lock_path("image").read_text())
    if missing:
        lock = _write_lines(scratch / "missing.txt", missing)
        _pip_install("--no-deps", "--require-hashes", "--requirement", lock)
    installed = installed_versions()
    if with_ray:
        # Ray's extras must match the base's OpenTelemetry and protobuf, so no lock can name them.
        ray = f"ray[default]=={installed.get('ray', RAY_VERSION)}"
        _pip_install(ray, "--constraint", _write_lines(scratch / "frozen.txt", pins_of(installed)))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    if faults := unmet(project["dependencies"], installed):
        sys.exit(
            "The base image's packages are left as they are, but the worker needs: "
            f"{', '.join(faults)}. Fix: build with a newer VLLM_VERSION."
        )
    run(sys.executable, "-c", "import boto3, runpod")
    # Without bytecode, every cold start compiles vLLM and torch anew. A few of their files are
    # templates or need a newer Python, so failures are expected.
    packages = _folder_of_vllm().parent
    subprocess.run([sys.executable, "-m", "compileall", "-qq", "-j0", packages], check=False)


def add_worker() -> None:
    _pip_install("--no-deps", "--no-build-isolation", ROOT)
    run(sys.executable, "-m", "vllm_worker.vllm_facts.facts")


def bake() -> None:
    if os.environ.get("MODEL_NAME", "").strip():
        if TOKEN_FILE.is_file():
            os.environ["HF_TOKEN"] = TOKEN_FILE.read_text().strip()
        run(sys.executable, "-m", "vllm_worker", "fetch", "--bake")
        os.environ.pop("HF_TOKEN", None)
    run(sys.executable, "-m", "vllm_worker.engine.prepare")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("dependencies", "worker", "bake"))
    parser.add_argument("--with-ray", type=str.lower, choices=("true", "false"), default="false")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # What libraries cache on the side (Xet's chunks and logs) must not end up in a layer.
        os.environ.update(HF_HOME=scratch, XDG_CACHE_HOME=scratch)
        if arguments.step == "dependencies":
            add_dependencies(arguments.with_ray == "true", Path(scratch))
        elif arguments.step == "worker":
            add_worker()
        else:
            bake()


if __name__ == "__main__":
    main()
