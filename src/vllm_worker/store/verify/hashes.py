"""Finds the checksum that a file on disk should have, in the records that its downloader left."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vllm_worker.store.checksum import Checksum, hub_checksum
from vllm_worker.store.listing import RemoteFile
from vllm_worker.store.verify.markers import (
    RECORDS,
    KnownFile,
    Markers,
    known_file,
    noted_checksum,
    stamp_of,
)
from vllm_worker.system.disk import read_text

CHANGED = "does not have the checksum that it was downloaded with"
FETCH_RECORDS = Path(RECORDS, "v1")
HUB_RECORDS = Path(".cache", "huggingface", "download")
_BUCKET_REPO = re.compile(r"models--(s3|tos)--.+--.+")
_BLOB = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_CONFIGS = ("config.json", "params.json", "adapter_config.json")
_TEXTS = (".json", ".jinja", ".py", ".txt", ".model", ".tiktoken")
_LARGEST_TEXT_BYTES = 64 * 2**20


def is_text(name: str) -> bool:
    """Whether the file is a config, a vocabulary or code. A folder's owner may edit such files."""
    return name.endswith(_TEXTS)


@dataclass(frozen=True)
class Hashes:
    markers: Markers = field(default_factory=Markers)
    listed: Mapping[str, RemoteFile] = field(default_factory=dict)  # the commit's listing

    def in_cache(self, snapshot: Path, name: str) -> KnownFile | None:
        """Returns a cached file with its checksum, taken from the listing or the blob's name."""
        path = snapshot / name
        listed = self.listed.get(name)
        if not listed:
            return _by_blob_name(path, name, snapshot.name)
        repo = next((p for p in snapshot.parents if p.name.startswith("models--")), None)
        checksum = listed.checksum or (noted_checksum(repo, listed.blob) if repo else None)
        return known_file(path, checksum, repo, listed.blob) if checksum else None

    def is_changed(self, name: str, file: KnownFile | None) -> bool:
        """Whether the file is known to have the wrong checksum.

        A text file is hashed now. For weights, only a marker from an earlier audit is consulted.
        """
        if file is None:
            return False
        try:
            stamp = stamp_of(file.path)
            is_sound = self.markers.recall(file, stamp)
            if is_sound is None and is_text(name) and stamp.size <= _LARGEST_TEXT_BYTES:
                is_sound = file.checksum.fits(file.path)
        except OSError:
            return False  # `find_damage` reports the reason
        return is_sound is False


def in_folder(folder: Path, name: str) -> KnownFile | None:
    """Returns a file in a user's folder with its checksum, if a downloader recorded one.

    Text files get none, because their owner may edit them.
    """
    if is_text(name):
        return None
    path = folder / name
    return _by_blob_name(path, name, folder.name) or _by_us(folder, name) or _by_hub(folder, name)


def _checksum_named(blob: str) -> Checksum | None:
    """The Hub names a large file's blob by its SHA-256, and a small file's by its Git blob id."""
    return hub_checksum(blob, is_git=len(blob) == 40)


def _by_blob_name(path: Path, name: str, commit: str) -> KnownFile | None:
    real = Path(os.path.realpath(path))
    repo, blob = real.parent.parent, real.name
    if real.parent.name != "blobs" or not repo.name.startswith("models--"):
        return None
    if _BUCKET_REPO.fullmatch(repo.name):
        checksum = noted_checksum(repo, blob)
    else:
        try:
            # This is the blob name that we make up when a mirror gives no hash. It is not a
            # checksum.
            made_up = RemoteFile(name, real.stat().st_size, f"{commit}:", "git").blob
        except OSError:
            return None
        checksum = None if blob == made_up else _checksum_named(blob)
    return KnownFile(real, checksum, repo, blob) if checksum else None


def _by_us(folder: Path, name: str) -> KnownFile | None:
    """Uses the records that `vllm-worker fetch` leaves in a plain folder."""
    blob = read_text(folder / FETCH_RECORDS / name) or ""
    if not _BLOB.fullmatch(blob):
        return None
    checksum = noted_checksum(folder, blob)
    if checksum is None:
        # A bucket's blob names are not checksums. A folder came from the Hub if its config has a
        # 40-character Git id.
        records = [read_text(folder / FETCH_RECORDS / config) for config in _CONFIGS]
        is_from_hub = any(len(record or "") == 40 for record in records)
        checksum = _checksum_named(blob) if is_from_hub else None
    return known_file(folder / name, checksum, folder, blob) if checksum else None


def _by_hub(folder: Path, name: str) -> KnownFile | None:
    """Uses the records of `hf download --local-dir`. They do not apply to a file that is newer."""
    try:
        _, blob, time = (read_text(folder / HUB_RECORDS / f"{name}.metadata") or "").split()
        if (folder / name).stat().st_mtime > float(time):
            return None
    except (OSError, ValueError):
        return None
    checksum = _checksum_named(blob)
    return known_file(folder / name, checksum, folder, blob) if checksum else None
