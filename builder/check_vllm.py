"""Check the worker against official vLLM wheels: `make check-vllm ARGS="0.35.0"`.

Each wheel is unpacked over this environment, with only those dependencies that the lock lacks
altogether, and tests/contract runs on it. That needs no GPU and runs no kernel, so it shows that
the seam fits, not that a model runs.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
NEWEST = "newest"
_TESTS = ("tests/contract/vllm_contract.py", "tests/engine/test_shared_state.py", "tests/settings")


def locked_versions() -> dict[str, str]:
    lock = (ROOT / "builder" / "requirements-gpu.txt").read_text()
    return dict(re.findall(r"^([\w.-]+)==([\w.]+)", lock, re.MULTILINE))


def install(version: str, target: str) -> str | None:
    """The version that was installed, or None after the installer has said why not."""
    if not _unpack(["vllm" if version == NEWEST else f"vllm=={version}"], target):
        return None
    wheel = metadata.Distribution.at(next(Path(target).glob("vllm-*.dist-info")))
    locked = locked_versions()
    new = [
        f"{needed.name}{needed.specifier}"
        for needed in map(Requirement, wheel.requires or ())
        if canonicalize_name(needed.name) not in locked
        and (needed.marker is None or needed.marker.evaluate({"extra": ""}))
    ]
    return wheel.version if not new or _unpack(new, target) else None


def _unpack(requirements: list[str], target: str) -> bool:
    uv = shutil.which("uv")
    if uv is None:
        sys.exit("uv is not on PATH. Fix: run this as `make check-vllm`.")
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python", sys.executable]
    command = [uv, "pip", "install", *options, "--target", target, *requirements]
    return subprocess.run(command, check=False).returncode == 0


def check(version: str) -> tuple[str, bool]:
    with tempfile.TemporaryDirectory(prefix="check-vllm-") as target:
        installed = install(version, target)
        if installed is None:
            return version, False
        print(f"Checking vLLM {installed}", flush=True)
        environ = {
            **os.environ,
            "PYTHONPATH": target,
            "CHECKED_VLLM_VERSION": installed,
            "VLLM_CACHE_ROOT": f"{target}/cache",
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
        }
        # The configuration page describes the pinned release, and no engine can start.
        selection = ["-m", "not engine", "--ignore", "tests/settings/test_documentation.py"]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *selection, *_TESTS]
        tests = subprocess.run(command, cwd=ROOT, env=environ, check=False)
        return installed, tests.returncode == 0


def _version(text: str) -> str:
    text = text.removeprefix("v")
    if text != NEWEST and not re.fullmatch(r"\d+\.\d+[\w.]*", text):
        raise argparse.ArgumentTypeError(f"give a version such as 0.35.0, or `{NEWEST}`")
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", type=_version, help=f"default: pinned and {NEWEST}")
    versions = parser.parse_args().versions or (locked_versions()["vllm"], NEWEST)
    results = [check(version) for version in versions]
    for version, passed in results:
        print(f"vLLM {version}: {'passed' if passed else 'FAILED'}")
    return 0 if all(passed for _, passed in results) else 1


if __name__ == "__main__":
    sys.exit(main())
