"""Compiles the null GPU against the CUDA headers that an installation's wheels bring."""

import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")


def build_driver(packages: Path, parent: Path) -> Path:
    """Returns the library, which is built again only when its sources change."""
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(SOURCES.glob("*.*")))))
    library = parent / f"null-gpu-{digest.hexdigest()[:12]}" / "libcuda.so.1"
    if library.exists():
        return library
    cuda, nccl = packages / "nvidia" / "cu13", packages / "nvidia" / "nccl"
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        rest, draft = Path(scratch, "rest.c"), Path(scratch, library.name)
        names = sorted(_entry_points(cuda, nccl))
        rest.write_text(
            "".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in names)
        )
        _output(
            *("gcc", "-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{library.name}"),
            *(f"-I{cuda}/include", f"-I{nccl}/include", *SOURCES.glob("*.c"), rest),
            *("-o", draft, "-ldl"),
        )
        for name in _OTHER_NAMES:
            library.with_name(name).unlink(missing_ok=True)
            library.with_name(name).symlink_to(library.name)
        draft.replace(library)
    return library


def _entry_points(cuda: Path, nccl: Path) -> set[str]:
    # No wheel has the driver itself, so its functions are read from its header.
    header = _output("gcc", "-E", "-P", "-x", "c", cuda / "include" / "cuda.h")
    libraries = [*cuda.glob("lib/libcudart.so.*"), *cuda.glob("lib/libcublas*.so.*")]
    symbols = _output("nm", "-D", "--defined-only", *libraries, nccl / "lib" / "libnccl.so.2")
    return {
        *re.findall(r"\b(cu[A-Z]\w+) *\(", header),
        *re.findall(r" [TW] ((?:__cuda|cuda|cublas|nccl)\w+)", symbols),
    }


def _output(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)
