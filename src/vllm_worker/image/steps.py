"""The Dockerfile's steps, run on vLLM's image.

The first of them runs before the worker is installed, so this file imports nothing of it.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

RAY_VERSION = "2.60.0"
TOKEN_FILE = Path("/run/secrets/HF_TOKEN")
LOCK = Path(__file__).with_name("requirements-image.txt")
_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----\S*\s*[\w+/]{40}"
    rb"|\b(hf_[A-Za-z]{34}|rpa_[A-Za-z0-9]{40,})\b"
)
_LARGEST_KEY_FILE = 2**20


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


def _python(*arguments: object, fix: str = "", **variables: str) -> None:
    words = [sys.executable, *map(str, arguments)]
    if subprocess.run(words, env=os.environ | variables, check=False).returncode:
        sys.exit(fix or f"This command failed, for the reason above: {' '.join(words)}")


def _pip_install(*arguments: object, fix: str = "", **variables: str) -> None:
    variables |= {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    _python("-m", "pip", "install", "--no-cache-dir", *arguments, fix=fix, **variables)


def _write_lines(path: Path, lines: Iterable[str]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def install_under_pins(*wanted: object, scratch: Path, fix: str = "") -> None:
    """Adds packages, and changes none that is installed.

    The installed ones do not all agree: runpod declares a FastAPI that vLLM cannot use. pip would
    fail on that whenever it came across runpod, so it is shown them without what they require.
    """
    pins = list(pins_of(installed_versions()))
    for pin in pins:
        name, _, version = pin.partition("==")
        real = metadata.metadata(name)
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Provides-Extra: {extra}" for extra in real.get_all("Provides-Extra", [])]
        of_extras = [line for line in real.get_all("Requires-Dist", []) if "extra ==" in line]
        lines += [f"Requires-Dist: {line}" for line in of_extras]
        folder = scratch / "shown" / f"{name.replace('-', '_')}-{version}.dist-info"
        _write_lines(folder / "METADATA", lines)
    frozen = _write_lines(scratch / "pins-of-the-image.txt", pins)
    _pip_install(*wanted, "--constraint", frozen, fix=fix, PYTHONPATH=str(scratch / "shown"))


def add_dependencies(with_ray: bool, scratch: Path) -> None:
    vllm = importlib.util.find_spec("vllm")
    if vllm is None or vllm.origin is None:
        sys.exit(f"{sys.executable} has no vLLM. Fix: set VLLM_VERSION to a tag of vLLM's image.")
    # No resolver is asked: given runpod's FastAPI bound, it would replace the one vLLM needs.
    missing = missing_from(installed_versions(), LOCK.read_text())
    if missing:
        lock = _write_lines(scratch / "missing.txt", missing)
        _pip_install("--no-deps", "--require-hashes", "--requirement", lock)
    if with_ray:
        # Ray's extras must match the base's OpenTelemetry and protobuf, so no lock can name them.
        ray = f"ray[default]=={installed_versions().get('ray', RAY_VERSION)}"
        install_under_pins(ray, scratch=scratch)
    _python("-c", "import boto3, runpod")
    # Without bytecode, every cold start compiles vLLM and torch anew. A few of their files are
    # templates or need a newer Python, so failures are expected.
    packages = Path(vllm.origin).parents[1]
    subprocess.run([sys.executable, "-m", "compileall", "-qq", "-j0", packages], check=False)


def add_worker(source: Path) -> None:
    _pip_install("--no-deps", "--no-build-isolation", source.absolute())
    importlib.invalidate_caches()
    needed = [line for line in metadata.requires("vllm-worker") or () if "extra ==" not in line]
    faults = unmet(needed, installed_versions())
    if faults:
        sys.exit(
            "The base image's packages are left as they are, but the worker needs: "
            f"{', '.join(faults)}. Fix: build with a newer VLLM_VERSION."
        )
    _python("-m", "vllm_worker.vllm_facts.facts")


def bake() -> None:
    if os.environ.get("MODEL_NAME", "").strip():
        token = {"HF_TOKEN": TOKEN_FILE.read_text().strip()} if TOKEN_FILE.is_file() else {}
        _python("-m", "vllm_worker", "fetch", "--bake", **token)
    _python("-m", "vllm_worker.engine.prepare")


def add_requirements(file: Path, scratch: Path) -> None:
    fix = (
        f"{file} could not be installed, for the reason above. A version that is marked "
        "(constraint) is the image's own, which vLLM needs. Fix: allow that version."
    )
    install_under_pins("--requirement", file, scratch=scratch, fix=fix)


def files_with_keys(folder: Path) -> list[str]:
    def holds_a_key(file: Path) -> bool:
        is_small = file.stat().st_size <= _LARGEST_KEY_FILE
        return file.name == ".env" or (is_small and bool(_KEY.search(file.read_bytes())))

    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(str(file.relative_to(folder)) for file in files if holds_a_key(file))


def check_folder(folder: Path) -> None:
    found = files_with_keys(folder)
    if found:
        sys.exit(
            f"Whoever can pull the image would get the keys in {', '.join(found)}. Fix: list each "
            "such file in .dockerignore, and name its key under `secrets` in endpoint.yaml."
        )
    subprocess.run([sys.executable, "-m", "compileall", "-qq", folder], check=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "step", choices=("dependencies", "worker", "bake", "requirements", "folder")
    )
    parser.add_argument("path", nargs="?", type=Path, default=Path())
    parser.add_argument("--with-ray", type=str.lower, choices=("true", "false"), default="false")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # What libraries cache on the side (Xet's chunks and logs) must not end up in a layer.
        os.environ.update(HF_HOME=scratch, XDG_CACHE_HOME=scratch)
        if arguments.step == "dependencies":
            add_dependencies(arguments.with_ray == "true", Path(scratch))
        elif arguments.step == "worker":
            add_worker(arguments.path)
        elif arguments.step == "requirements":
            add_requirements(arguments.path, Path(scratch))
        elif arguments.step == "folder":
            check_folder(arguments.path)
        else:
            bake()


if __name__ == "__main__":
    main()
