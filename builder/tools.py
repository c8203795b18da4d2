"""Installs the outside programs that tests and linters use: `python -m builder.tools NAME ...`."""

import os
import shutil
import sys

from builder.environment import ROOT, run

_FOLDER = ROOT / ".venv-tools"
# conda-forge's package -> a file of it, and the versions that will do
_TOOLS = {
    "seaweedfs": ("bin/weed", ">=4"),
    "libfuse3": ("lib/libfuse3.so", ">=3.10"),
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
    run(
        *("micromamba", "install" if (_FOLDER / "conda-meta").exists() else "create"),
        *("--quiet", "--yes", "--prefix", _FOLDER, "--override-channels", "--channel=conda-forge"),
        *(name + _TOOLS[name][1] for name in missing),
    )


if __name__ == "__main__":
    main(sys.argv[1:])
