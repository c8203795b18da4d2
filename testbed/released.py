"""The released commit, for tests of what it promised: its programs run, and its files open."""

import functools
import io
import subprocess
import tarfile
import tempfile
from pathlib import Path

from testbed.harness import ROOT

COMMIT = "b5ca523"


@functools.cache
def _unpacked() -> tempfile.TemporaryDirectory:
    folder = tempfile.TemporaryDirectory(prefix="released-")
    archive = subprocess.check_output(["git", "archive", COMMIT], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder.name, filter="data")
    return folder


def released(path: str) -> Path:
    """Put `released("src")` on PYTHONPATH to run that commit's package in place of this one."""
    return Path(_unpacked().name, path)
