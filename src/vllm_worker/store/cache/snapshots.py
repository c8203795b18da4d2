"""Find the copies of a repo in every cache, and the commit that a revision stands for there."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_worker.store.cache.places import Cache, Places
from vllm_worker.store.listing import RemoteFile, recorded_listings
from vllm_worker.store.reference import COMMIT, DEFAULT_REVISION, HubRepo, Remote
from vllm_worker.store.verify.fileset import Copy, scan
from vllm_worker.system.disk import list_folder, read_text

PLATFORM_LABEL = "platform store"


def _children_named(folder: Path, name: str) -> list[Path]:
    """Matches in any letter case, the exact spelling first."""
    found = [path for path in list_folder(folder) if path.name.lower() == name.lower()]
    if not found and os.path.isdir(folder / name):  # the listing is stale
        return [folder / name]
    return sorted(found, key=lambda path: path.name != name)


def repo_dirs(cache: Cache, remote: Remote) -> list[Path]:
    return _children_named(cache.root, f"models--{remote.name}")


@dataclass(frozen=True)
class _Shelf:
    """One repo in one cache."""

    label: str
    folder: Path
    cache: Cache | None
    snapshots: dict[str, Path]
    refs: dict[str, str]

    def snapshot(self, commit: str) -> Path | None:
        if self.cache and COMMIT.fullmatch(commit):  # even if a stale listing lacks it
            return self.folder / "snapshots" / commit
        return self.snapshots.get(commit)

    def ref_age(self, revision: str) -> float:
        try:
            return -os.path.getmtime(self.folder / "refs" / revision)
        except OSError:
            return 0


def _shelf(label: str, folder: Path, cache: Cache | None) -> _Shelf:
    nested = cache is not None or os.path.isdir(folder / "snapshots")
    snapshots = {p.name: p for p in list_folder(folder / "snapshots" if nested else folder)}
    refs = {n: (read_text(folder / "refs" / n) or "").strip() for n in scan(folder / "refs")}
    return _Shelf(label, folder, cache, snapshots, {n: c for n, c in refs.items() if c})


class CachedRepo:
    def __init__(self, places: Places, remote: Remote) -> None:
        self._revision = remote.revision
        self._shelves = [
            _shelf(cache.label, folder, cache)
            for cache in places.caches
            for folder in repo_dirs(cache, remote)
        ]
        if isinstance(remote, HubRepo) and places.platform_store:
            folders = [places.platform_store]
            for part in remote.repo_id.split("/"):
                folders = [child for folder in folders for child in _children_named(folder, part)]
            self._shelves += [_shelf(PLATFORM_LABEL, folder, None) for folder in folders]
        if isinstance(remote, HubRepo) and remote.subfolder:
            self._shelves = [shelf for shelf in self._shelves if shelf.label != PLATFORM_LABEL]
            for whole in CachedRepo(places, replace(remote, subfolder=""))._shelves:
                inner = {
                    commit: path / remote.subfolder for commit, path in whole.snapshots.items()
                }
                # Its records are of the whole repo's names, so they are not looked up.
                self._shelves.append(_Shelf(whole.label, Path(os.devnull), None, inner, whole.refs))

    def named_commits(self) -> list[str]:
        """Snapshots known to be the revision: the image's first, then the latest recorded."""
        revision = self._revision
        if COMMIT.fullmatch(revision):
            return [revision]
        shelves = sorted(self._shelves, key=lambda s: (s.label != "image", s.ref_age(revision)))
        found = [shelf.refs[revision] for shelf in shelves if revision in shelf.refs]
        found += [revision for shelf in shelves if revision in shelf.snapshots]
        if not found and re.fullmatch(r"[0-9a-f]{7,}", revision):
            matches = {c for shelf in shelves for c in shelf.snapshots if c.startswith(revision)}
            found = list(matches) if len(matches) == 1 else []
        return list(dict.fromkeys(found))

    def unnamed_commits(self) -> list[str]:
        """Snapshots that no ref explains. They may stand in for the default branch only."""
        if self._revision != DEFAULT_REVISION:
            return []
        explained = {commit for shelf in self._shelves for commit in shelf.refs.values()}
        found = [
            commit
            for shelf in self._shelves
            if DEFAULT_REVISION not in shelf.refs
            for commit in shelf.snapshots
            if commit not in explained and COMMIT.fullmatch(commit)
        ]
        return list(dict.fromkeys(found))

    def copies(self, commit: str, expected: Collection[str] = ()) -> list[Copy]:
        """The fullest first, so that a complete copy is used on its own."""
        copies = [
            Copy(shelf.label, folder, names, shelf.cache)
            for shelf in self._shelves
            if (folder := shelf.snapshot(commit)) and (names := scan(folder, expected))
        ]
        if not COMMIT.fullmatch(commit):
            # Two folders called "main" may hold different commits.
            return sorted(copies, key=lambda copy: -len(copy.names))[:1]
        return sorted(copies, key=lambda copy: (copy.label != "image", -len(copy.names)))

    def describe_copies(self) -> list[dict[str, object]]:
        return [
            {
                "label": shelf.label,
                "path": str(folder),
                "commit": commit,
                "refs": sorted(name for name, target in shelf.refs.items() if target == commit),
                "files": len(scan(folder)),
            }
            for shelf in self._shelves
            for commit, folder in shelf.snapshots.items()
        ]

    def recorded_files(self, commit: str) -> dict[str, RemoteFile]:
        """Every file of the commit, with its digest if any record has that. Empty if unknown."""
        if not COMMIT.fullmatch(commit):
            return {}
        found = [each.files for s in self._shelves for each in recorded_listings(s.folder, commit)]
        return max(found, key=lambda files: any(f.digest for f in files.values()), default={})

    def absent(self, commit: str) -> set[str]:
        """Files that huggingface_hub has noted the repo does not have."""
        if not COMMIT.fullmatch(commit):
            return set()
        return {name for s in self._shelves for name in scan(s.folder / ".no_exist" / commit)}
