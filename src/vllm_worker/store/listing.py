"""What a repo or bucket holds at one commit, and the record of it that is kept on disk."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from vllm_worker.disk import write_atomically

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
        """Its name under blobs/. The digest comes from a server, so it is not trusted as a path."""
        if self.algorithm != "etag" and re.fullmatch(r"[0-9a-f]{40,64}", self.digest):
            return self.digest
        return hashlib.sha256(f"{self.name}\0{self.size}\0{self.digest}".encode()).hexdigest()


@dataclass(frozen=True)
class Listing:
    commit: str
    files: dict[str, RemoteFile]


def save_listing(repo_dir: Path, listing: Listing) -> None:
    files = {name: {"size": file.size} for name, file in listing.files.items()}
    record = json.dumps({"format_version": _FORMAT_VERSION, "files": files})
    write_atomically(repo_dir / ".vllm-worker" / f"{listing.commit}.json", record)


def recorded_sizes(repo_dir: Path, commit: str) -> dict[str, int] | None:
    """Every file of the commit with its size, from our record or huggingface_hub's own."""
    for folder in (".vllm-worker", "trees"):
        try:
            record = json.loads((repo_dir / folder / f"{commit}.json").read_bytes())
            if record["format_version"] == _FORMAT_VERSION:
                files = record["files"].items()
                return {name: int(f.get("lfs_size") or f["size"]) for name, f in files}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            continue
    return None
