"""The list of files in a repo or bucket at one commit, and its record on disk."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_worker.store.checksum import Checksum, hub_checksum
from vllm_worker.system.disk import write_atomically

_FORMAT_VERSION = 1


def is_safe_name(name: str) -> bool:
    """Whether joining `name` to a folder is sure to stay inside that folder."""
    return (
        name.isprintable()
        and "\\" not in name
        and all(
            part not in ("", ".", "..") and len(part.encode()) < 256 for part in name.split("/")
        )
    )


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    digest: str
    algorithm: str  # "sha256", "git" (a blob id) or "etag"

    @property
    def blob(self) -> str:
        """The file's name in a cache's blobs/ folder.

        The digest comes from a server, so it is used as a name only if it is plain hexadecimal.
        """
        if self.algorithm != "etag" and re.fullmatch(r"[0-9a-f]{40,64}", self.digest):
            return self.digest
        return hashlib.sha256(f"{self.name}\0{self.size}\0{self.digest}".encode()).hexdigest()

    @property
    def checksum(self) -> Checksum | None:
        """None for an ETag, because only the bucket's reply shows whether an ETag is a hash."""
        if self.algorithm == "etag":
            return None
        return hub_checksum(self.digest, is_git=self.algorithm == "git")


@dataclass(frozen=True)
class Listing:
    commit: str
    files: dict[str, RemoteFile]


def save_listing(repo_dir: Path, listing: Listing) -> None:
    files = {
        name: {"size": file.size, "digest": file.digest, "algorithm": file.algorithm}
        for name, file in listing.files.items()
    }
    record = json.dumps({"format_version": _FORMAT_VERSION, "files": files})
    write_atomically(repo_dir / ".vllm-worker" / f"{listing.commit}.json", record)


def recorded_listings(repo_dir: Path, commit: str) -> list[Listing]:
    """Reads the listings that this package and huggingface_hub recorded for a commit.

    A record from an earlier release of this package has sizes but no digests.
    """
    listings = []
    for folder in (".vllm-worker", "trees"):
        try:
            record = json.loads((repo_dir / folder / f"{commit}.json").read_bytes())
            if record["format_version"] == _FORMAT_VERSION:
                files = {name: _recorded(name, entry) for name, entry in record["files"].items()}
                listings.append(Listing(commit, files))
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            continue
    return listings


def _recorded(name: str, entry: dict[str, Any]) -> RemoteFile:
    size = int(entry.get("lfs_size") or entry["size"])
    if entry.get("lfs_sha256"):
        return RemoteFile(name, size, str(entry["lfs_sha256"]), "sha256")
    digest = entry.get("digest") or entry.get("blob_id") or ""
    return RemoteFile(name, size, str(digest), str(entry.get("algorithm", "git")))
