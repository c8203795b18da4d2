"""Make .venv match a lock. Runs on a bare Python, so it uses the standard library only."""

import argparse
import hashlib
import importlib.util
import platform
import shutil
import subprocess
import sys
from pathlib import Path

BUILDER = Path(__file__).resolve().parent
ROOT = BUILDER.parent
VENV = ROOT / ".venv"
UV_HOME = ROOT / ".venv-uv"
SUPPORTED_PYTHONS = ((3, 11), (3, 12), (3, 13), (3, 14))


def lock_path(name: str) -> Path:
    # The image's lock is in the package, since `vllm-worker init` builds from that alone.
    folder = ROOT / "src" / "vllm_worker" / "image" if name == "image" else BUILDER
    return folder / f"requirements-{name}.txt"


def run(*command: object) -> None:
    words = [str(word) for word in command]
    if subprocess.run(words, cwd=ROOT, check=False).returncode:
        sys.exit(f"This command failed, for the reason above: {' '.join(words)}")


def _digest(*files: Path) -> str:
    # The checkout's path counts, because a virtual environment does not survive a move.
    content = b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(bytes(ROOT) + content).hexdigest()


def _is_stamped(folder: Path, digest: str) -> bool:
    stamp = folder / ".stamp"
    return stamp.is_file() and stamp.read_text() == digest


def pinned_uv() -> Path:
    """uv, installed by pip and checked against its hash."""
    digest = _digest(lock_path("uv"))
    if not _is_stamped(UV_HOME, digest):
        shutil.rmtree(UV_HOME, ignore_errors=True)
        install = ["-m", "pip", "install", "-qq", "--require-hashes", "-r", lock_path("uv")]
        # Distributions ship pip and ensurepip separately; either one is enough.
        if importlib.util.find_spec("pip"):
            run(sys.executable, *install, "--target", UV_HOME)
        else:
            run(sys.executable, "-m", "venv", UV_HOME)
            run(UV_HOME / "bin" / "python", *install)
        (UV_HOME / ".stamp").write_text(digest)
    return UV_HOME / "bin" / "uv"


def _has_gpu() -> bool:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return b"GPU" in listing.stdout


def _check_machine() -> None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        sys.exit(
            f"vLLM has no wheel for {platform.system()} on {platform.machine()}. "
            "Fix: use Linux on x86-64 or ARM64, in a container or WSL if need be."
        )
    if sys.version_info[:2] not in SUPPORTED_PYTHONS:
        sys.exit(
            f"vLLM needs Python 3.11 to 3.14, and {sys.executable} is {platform.python_version()}. "
            "Fix: name another one, as in `make run PYTHON=python3.12`."
        )


def set_up(engine: str) -> None:
    lock, python = lock_path(engine), VENV / "bin" / "python"
    digest = _digest(lock, ROOT / "pyproject.toml")
    if python.exists() and _is_stamped(VENV, digest):
        return
    _check_machine()
    print(
        f"Installing {lock.relative_to(ROOT)} into .venv (several GB, the first time).", flush=True
    )
    uv = pinned_uv()
    if not python.exists() or str(VENV) not in (VENV / "bin" / "activate").read_text():
        run(uv, "venv", "--quiet", "--clear", "--python", sys.executable, VENV)
    target = ("--quiet", "--python", python)
    run(uv, "pip", "sync", *target, "--require-hashes", "--compile-bytecode", lock)
    run(uv, "pip", "install", *target, "--no-deps", "--no-build-isolation", "--editable", ROOT)
    (VENV / ".stamp").write_text(digest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("auto", "cpu", "gpu"), help="which build of vLLM")
    engine = parser.parse_args().engine
    if engine == "auto":
        engine = "gpu" if _has_gpu() else "cpu"
    set_up(engine)


if __name__ == "__main__":
    main()
