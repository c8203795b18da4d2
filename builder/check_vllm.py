"""Check this checkout against official vLLM wheels: `make check-vllm ARGS="0.36.0"`.

Each wheel is unpacked once into .venv-wheels/, with only those dependencies that the lock lacks
altogether. The contract tests then run with that folder in front of .venv. They need no GPU and
run no kernel, so they show that the worker fits vLLM's code, and not that a model runs.

Arguments after `--` replace the usual tests: `ARGS="0.36.0 -- tests/contract -k media"`.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
NEWEST = "newest"
_WHEELS = ROOT / ".venv-wheels"
_UV = ROOT / ".venv-uv" / "bin" / "uv"
_TESTS = ("tests/contract/vllm_contract.py", "tests/engine/test_shared_state.py", "tests/settings")


def locked_versions() -> dict[str, str]:
    lock = (ROOT / "builder" / "requirements-gpu.txt").read_text()
    return dict(re.findall(r"^([\w.-]+)==([\w.]+)", lock, re.MULTILINE))


def _wheel_in(folder: Path) -> metadata.Distribution:
    return metadata.Distribution.at(next(folder.glob("vllm-*.dist-info")))


def unpacked_wheel(version: str) -> Path | None:
    """The folder that holds this release, or None after the installer has said why it failed."""
    folder = _WHEELS / version
    if folder.is_dir() and version != NEWEST:
        return folder
    draft = _WHEELS / f"{version}.partial"
    shutil.rmtree(draft, ignore_errors=True)
    if not _unpack(["vllm" if version == NEWEST else f"vllm=={version}"], draft):
        return None
    locked = locked_versions()
    lacking = [
        f"{needed.name}{needed.specifier}"
        for needed in map(Requirement, _wheel_in(draft).requires or ())
        if canonicalize_name(needed.name) not in locked
        and (needed.marker is None or needed.marker.evaluate({"extra": ""}))
    ]
    if lacking and not _unpack(lacking, draft):
        return None
    shutil.rmtree(folder, ignore_errors=True)
    return draft.rename(folder)


def _unpack(requirements: list[str], target: Path) -> bool:
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python", sys.executable]
    command = [str(_UV), "pip", "install", *options, "--target", str(target), *requirements]
    return subprocess.run(command, check=False).returncode == 0


def check(version: str, tests: list[str]) -> tuple[str, bool]:
    folder = unpacked_wheel(version)
    if folder is None:
        return version, False
    installed = _wheel_in(folder).version
    print(f"Checking vLLM {installed}", flush=True)
    environ = {
        **os.environ,
        # src/ is named because .venv may have been made for another checkout.
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT / "src")]),
        "CHECKED_VLLM_VERSION": installed,
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    # The configuration page describes the pinned release, and no engine can start.
    selection = ["-m", "not engine", "--ignore", "tests/settings/test_documentation.py"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *selection, *tests]
    return installed, subprocess.run(command, cwd=ROOT, env=environ, check=False).returncode == 0


def _version(text: str) -> str:
    text = text.removeprefix("v")
    if text != NEWEST and not re.fullmatch(r"\d+\.\d+[\w.]*", text):
        raise argparse.ArgumentTypeError(f"give a version such as 0.35.0, or `{NEWEST}`")
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", type=_version, help=f"default: pinned and {NEWEST}")
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    versions = parser.parse_args(words[:end]).versions or (locked_versions()["vllm"], NEWEST)
    results = [check(version, words[end + 1 :] or list(_TESTS)) for version in versions]
    for version, passed in results:
        print(f"vLLM {version}: {'passed' if passed else 'FAILED'}")
    return 0 if all(passed for _, passed in results) else 1


if __name__ == "__main__":
    sys.exit(main())
