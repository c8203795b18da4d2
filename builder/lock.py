"""Write the locks from pyproject.toml. Arguments go to uv, as in `--upgrade-package boto3`."""

import sys

from builder.environment import BUILDER, ROOT, lock_path, pinned_uv, run

_DEVELOPMENT = ("--group", "dev")
_LOCKS = {
    "cpu": ("--extra", "cpu", *_DEVELOPMENT),
    "gpu": ("--extra", "gpu", *_DEVELOPMENT),
    # What the worker needs besides vLLM. The image takes from it only what its base lacks.
    "image": (
        *("--group", "image", "--constraints", lock_path("gpu")),
        *("--excludes", BUILDER / "image-excludes.txt"),
    ),
}


def main() -> None:
    for name, options in _LOCKS.items():
        run(
            *(pinned_uv(), "pip", "compile", "pyproject.toml", *options),
            *(
                "--overrides",
                ROOT / "src/vllm_worker/overrides.txt",
                "--output-file",
                lock_path(name),
            ),
            *("--universal", "--python-version", "3.11", "--generate-hashes"),
            *("--quiet", "--no-annotate", "--custom-compile-command", "make lock"),
            *sys.argv[1:],
        )


if __name__ == "__main__":
    main()
