"""Writes a view, which is the folder of links that the engine reads.

A view of a repo is named after its commit. A plain folder has no commit, so its view is named after
a fingerprint of its files.
"""

import fcntl
import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vllm_worker.store.verify.fileset import scan
from vllm_worker.system.disk import link_atomically, remove, write_atomically

VIEWS = Path("views", "v1")
_OWNERS = Path("views", "owners-v1")
_READ_WHOLE = 2**20
_SAMPLES, _SAMPLE_SIZE = 8, 4096


def _sample(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size <= _READ_WHOLE:
            return hashlib.sha256(file.read()).digest()
        # Two fine-tunes of one model have the same sizes and headers, so the data must be sampled.
        offsets = ((size - _SAMPLE_SIZE) * step // (_SAMPLES - 1) for step in range(_SAMPLES))
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_SIZE, offset) for offset in offsets)
        return hashlib.sha256(b"%d\0%s" % (size, samples)).digest()


def fingerprint(files: Mapping[str, Path]) -> str:
    """Hashes the files' names and samples of their content.

    The paths are left out, so a copy on another disk has the same fingerprint.
    """
    names, digest = sorted(files), hashlib.sha256()
    with ThreadPoolExecutor(8) as pool:
        samples = pool.map(_sample, [files[name] for name in names])
        for name, sample in zip(names, samples, strict=True):
            digest.update(os.fsencode(name) + b"\0" + sample)
    return digest.hexdigest()[:40]


def claim_view(local_dir: Path, view: Path, folder: Path, origin_commit: str | None) -> Path:
    """Returns a path for the view that no other folder on this machine uses.

    Two different folders can have the same fingerprint, because it is made of samples. The first of
    them gets `view`, which is the same path on every machine. Any other gets a suffix.
    """
    owner = f"{origin_commit or '-'} {os.path.realpath(folder)}"
    owner_id = hashlib.sha256(os.fsencode(owner)).hexdigest()[:16]
    apart = view.with_name(f"{view.name}-{owner_id}")
    record = local_dir / _OWNERS / view.relative_to(local_dir / VIEWS)
    record.parent.mkdir(parents=True, exist_ok=True)
    with record.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # locks are reliable on local disk
        file.seek(0)
        first = os.fsdecode(file.read())
        if first == owner:
            return view
        if apart.exists() or os.path.isdir(first.partition(" ")[2]):
            return apart
        file.truncate(0)
        file.write(os.fsencode(owner))
    return view


def build_view(view: Path, links: Mapping[str, Path], texts: Mapping[str, bytes]) -> None:
    """Updates the view file by file, so that an engine that is reading it never misses a file."""
    view.mkdir(parents=True, exist_ok=True)
    for name, target in links.items():
        if name not in texts:
            link_atomically(view / name, str(target))
    for name, content in texts.items():
        path = view / name
        if path.is_symlink() or not path.exists() or path.read_bytes() != content:
            write_atomically(path, content)
    for name in scan(view) - links.keys() - texts.keys():
        remove(view / name)
