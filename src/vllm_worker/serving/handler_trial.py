"""Imports a handler's file with no engine: `python -m vllm_worker.serving.handler_trial FILE`."""

import contextlib
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.serving.handler_file import holds_own_code, unusable

_SECONDS = 300


def check_handler_file(file: Path) -> None:
    """The file runs in another process, so nothing that it does stays in this one."""
    if not holds_own_code(file):
        return
    if not file.is_file():
        raise unusable(file, "is not a file")
    command = [sys.executable, "-m", __name__, str(file)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise unusable(file, f"was still being imported after {_SECONDS} s") from None
    if done.returncode:
        last_lines = done.stderr.decode(errors="replace").strip().splitlines()[-4:]
        message = "\n".join([f"{file} cannot be imported:", *last_lines])
        hint = "Correct the file, or install what it imports."
        raise WorkerError(Code.HANDLER_FAILED, message, hint, Blame.DEPLOYMENT)


def main(file: Path) -> None:
    source = file.read_bytes()
    sys.path.insert(0, str(file.resolve().parent))
    with contextlib.ExitStack() as stack:
        # The file may start a worker with no `__main__` guard.
        stack.enter_context(mock.patch("vllm_worker.start"))
        if b"runpod" in source:
            stack.enter_context(mock.patch("runpod.serverless.start"))
        names = runpy.run_path(str(file), run_name=file.stem)
    if not (callable(names.get("handler")) or re.search(rb"\bstart\(", source)):
        sys.exit(f"{file} starts no worker and defines no function named handler.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
