"""Installs the outside programs that tests and linters use: `python -m builder.tools NAME ...`."""

import os
import shutil
import sys
from pathlib import Path

from builder.environment import ROOT, run

_FOLDER = ROOT / ".venv-tools"
# conda-forge's package -> a file of it, and the versions that will do
_TOOLS = {
    "seaweedfs": ("bin/weed", ">=4"),
    # conda-forge's build of 3.18 never answers statx, with which safetensors opens a file.
    "libfuse3": ("lib/libfuse3.so", ">=3.10,<3.18"),
    "buildah": ("bin/buildah", ">=1.40"),
    "actionlint": ("bin/actionlint", ">=1.7"),
    "shellcheck": ("bin/shellcheck", ">=0.10"),
}


def main(names: list[str]) -> None:
    missing = [name for name in names if not (_FOLDER / _TOOLS[name][0]).exists()]
    if not missing:
        return
    if not shutil.which("micromamba"):
        problem = f"micromamba is needed to install {', '.join(missing)}. Put it on PATH."
        if os.environ.get("CI"):
            sys.exit(problem)
        print(problem, file=sys.stderr)
        return
    _install(_FOLDER, [name + _TOOLS[name][1] for name in missing])


def python_of(version: str) -> Path:
    """An interpreter of this version, such as 3.14. It is installed on first use."""
    # Not in .venv-tools, whose programs go on PATH and would hide the usual Python.
    folder = ROOT / f".venv-python{version}"
    python = folder / "bin" / "python"
    if not python.exists():
        if not shutil.which("micromamba"):
            sys.exit(f"micromamba is needed to install Python {version}. Put it on PATH.")
        _install(folder, [f"python={version}"])
    return python


def _install(folder: Path, packages: list[str]) -> None:
    action = "install" if (folder / "conda-meta").exists() else "create"
    options = ["--quiet", "--yes", "--override-channels", "--channel=conda-forge"]
    run("micromamba", action, *options, "--prefix", folder, *packages)


if __name__ == "__main__":
    main(sys.argv[1:])
