"""The folder of links that the engine is given, and the fingerprint that names a plain folder."""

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
        # Two fine-tunes share their sizes and headers, so the data itself has to be sampled.
        offsets = ((size - _SAMPLE_SIZE) * step // (_SAMPLES - 1) for step in range(_SAMPLES))
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_SIZE, offset) for offset in offsets)
        return hashlib.sha256(b"%d\0%s" % (size, samples)).digest()


def fingerprint(files: Mapping[str, Path]) -> str:
    """Made of names and content alone, so a copy on another disk has the same one."""
    names, digest = sorted(files), hashlib.sha256()
    with ThreadPoolExecutor(8) as pool:
        for name, sample in zip(
            names, pool.map(_sample, map(files.__getitem__, names)), strict=True
        ):
            digest.update(os.fsencode(name) + b"\0" + sample)
    return digest.hexdigest()[:40]


def claim_view(local_dir: Path, view: Path, folder: Path, origin_commit: str | None) -> Path:
    """The view that is this folder's alone. Samples cannot tell every two folders apart.

    The first folder with a fingerprint gets `view`, the path that it has on any other machine.
    """
    owner = f"{origin_commit or '-'} {os.path.realpath(folder)}"
    owner_id = hashlib.sha256(os.fsencode(owner)).hexdigest()[:16]
    apart = view.with_name(f"{view.name}-{owner_id}")
    record = local_dir / _OWNERS / view.relative_to(local_dir / VIEWS)
    record.parent.mkdir(parents=True, exist_ok=True)
    with record.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # this is local disk, where locks hold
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
    """Updated file by file, so that an engine already reading it never finds a gap."""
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
