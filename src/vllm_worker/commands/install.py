"""`vllm-worker install`: adds vLLM to this environment, which pip alone cannot resolve."""

import argparse
import importlib.util
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError

OVERRIDES = Path(__file__).parents[1] / "overrides.txt"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker install",
        description="Add vLLM to this Python environment (several GB), to run a worker here.",
        epilog="example: vllm-worker install cpu",
    )
    parser.add_argument(
        "build", nargs="?", choices=("cpu", "gpu"), help="default: gpu if nvidia-smi is installed"
    )
    build = parser.parse_args(argv).build or ("gpu" if shutil.which("nvidia-smi") else "cpu")
    if sys.platform != "linux":
        hint = "Use Linux, in a container or WSL if need be. The other commands need no vLLM."
        raise WorkerError(Code.VLLM_UNSUPPORTED, "vLLM runs on Linux only.", hint, Blame.DEPLOYMENT)
    declared = [line.partition(";") for line in metadata.requires("vllm-worker") or ()]
    wanted = [name for name, _, marker in declared if not marker or f'"{build}"' in marker]
    uv_on_path = shutil.which("uv")
    uv = [uv_on_path] if uv_on_path else [sys.executable, "-m", "uv"]
    if not (uv_on_path or importlib.util.find_spec("uv")):
        _run(sys.executable, "-m", "pip", "install", "--quiet", "uv")
    options = ("--python", sys.executable, "--compile-bytecode", "--overrides", OVERRIDES.name)
    print(f"Installing vLLM's {build} build into {sys.prefix}. This takes minutes.", flush=True)
    _run(*uv, "pip", "install", "--quiet", *options, *wanted)
    print("Done. Try: vllm-worker serve")
    return 0


def _run(*command: str) -> None:
    # uv splits the path of the overrides at spaces, so it is given from their folder.
    if subprocess.run(command, cwd=OVERRIDES.parent, check=False).returncode:
        message = "The install failed, for the reason above."
        raise WorkerError(Code.PACKAGE_MISSING, message, "Correct that, and run this again.")
