"""The released commits, for tests that their programs still run and their files still open."""

import functools
import io
import subprocess
import tarfile
import tempfile
from pathlib import Path

from testbed.harness import ROOT

# Both call themselves 0.1.0. What either stored must open, and the programs of the last must run.
FIRST, LAST = "b5ca523", "5fefe87"


@functools.cache
def _unpacked(commit: str) -> tempfile.TemporaryDirectory:
    folder = tempfile.TemporaryDirectory(prefix="released-")
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder.name, filter="data")
    return folder


def released(path: str, commit: str = FIRST) -> Path:
    """Put `released("src")` on PYTHONPATH to run that commit's package in place of this one."""
    return Path(_unpacked(commit).name, path)
