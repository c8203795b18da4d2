"""File operations that stay correct beside other writers: write privately, then rename."""

import contextlib
import os
import shutil
from pathlib import Path

PRIVATE_SUFFIX = ".vllm-worker.incomplete"


def private_path(folder: Path) -> Path:
    return folder / f".{os.urandom(8).hex()}{PRIVATE_SUFFIX}"


def remove(path: Path) -> None:
    """Best effort: what is left behind costs space, never correctness."""
    with contextlib.suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    private = private_path(path.parent)
    try:
        private.write_bytes(content.encode() if isinstance(content, str) else content)
        private.replace(path)
    finally:
        remove(private)


def link_atomically(path: Path, target: str) -> None:
    with contextlib.suppress(OSError):
        if os.readlink(path) == target:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    private = private_path(path.parent)
    private.symlink_to(target)
    private.replace(path)


def has_true_files(folder: Path) -> bool:
    """False on a volume of objects, where a rename is a copy and times prove nothing.

    Nothing asks that directly. But only a file that exists apart from its name can have two.
    """
    first, second = private_path(folder), private_path(folder)
    try:
        first.write_bytes(b"")
        os.link(first, second)
        return first.stat().st_nlink > 1 or second.stat().st_nlink > 1
    except OSError:
        return False
    finally:
        remove(first)
        remove(second)


def is_on_fuse(path: Path) -> bool:
    device = path.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = (read_text(Path("/proc/self/mountinfo")) or "").splitlines()
    return any(line.split()[2] == number and " - fuse" in line for line in mounts)


def read_text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None


def list_folder(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def nearest_existing(path: Path) -> Path:
    return next(p for p in (path, *path.absolute().parents) if os.path.exists(p))


def looks_writable(path: Path) -> bool:
    """Sees read-only mounts and permissions. Only a write can tell about a quota."""
    existing = nearest_existing(path)
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
