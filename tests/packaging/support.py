import os
import shutil
import subprocess
from pathlib import Path

from packaging.requirements import Requirement

from testbed.harness import ROOT, worker_environment


def installer_environment(**variables: str | None) -> dict[str, str]:
    """A worker's environment with no model settings, plus what pip and uv need on this machine."""
    installers = {
        name: value for name, value in os.environ.items() if name.startswith(("PIP_", "UV_"))
    }
    unset = dict.fromkeys(("MODEL_NAME", "DTYPE", "MAX_MODEL_LEN", "VIRTUAL_ENV", "PYTHONPATH"))
    return worker_environment(**{**installers, **unset, **variables})


def output_of(*command: object, **options: object) -> str:
    """Its stdout and stderr together. The command must succeed."""
    result = subprocess.run(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        stdin=subprocess.DEVNULL,
        text=True,
        timeout=1200,
        **options,
    )
    assert result.returncode == 0, f"{command}\n{result.stdout[-8000:]}"
    return result.stdout


def copy_project(target: Path) -> Path:
    """The working tree without what git ignores, so that building leaves the checkout clean."""
    patterns = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    return Path(shutil.copytree(ROOT, target, ignore=shutil.ignore_patterns(".git", *patterns)))


def locked_versions(lock: Path) -> dict[str, str]:
    """Where a lock pins a package twice, the version for this Python wins."""
    lines = (line.rstrip(" \\") for line in lock.read_text().splitlines() if line[:1].isalnum())
    pins = sorted(map(Requirement, lines), key=lambda pin: not pin.marker or pin.marker.evaluate())
    return {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}
