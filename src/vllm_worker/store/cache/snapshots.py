"""Finds a repo's snapshots in all caches, and the commit that a revision points to there."""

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
    """Returns the entries called `name` in any letter case, with the exact spelling first."""
    found = [path for path in list_folder(folder) if path.name.lower() == name.lower()]
    if not found and os.path.isdir(folder / name):  # the volume's directory listing is stale
        return [folder / name]
    return sorted(found, key=lambda path: path.name != name)


def repo_dirs(cache: Cache, remote: Remote) -> list[Path]:
    return _children_named(cache.root, f"models--{remote.name}")


@dataclass(frozen=True)
class _RepoFolder:
    """The folder of one repo in one cache."""

    label: str
    folder: Path
    cache: Cache | None
    snapshots: dict[str, Path]
    refs: dict[str, str]

    def snapshot(self, commit: str) -> Path | None:
        if self.cache and COMMIT.fullmatch(commit):  # even if a stale directory listing lacks it
            return self.folder / "snapshots" / commit
        return self.snapshots.get(commit)

    def ref_age(self, revision: str) -> float:
        try:
            return -os.path.getmtime(self.folder / "refs" / revision)
        except OSError:
            return 0


def _read_repo_folder(label: str, folder: Path, cache: Cache | None) -> _RepoFolder:
    nested = cache is not None or os.path.isdir(folder / "snapshots")
    snapshots = {p.name: p for p in list_folder(folder / "snapshots" if nested else folder)}
    refs = {n: (read_text(folder / "refs" / n) or "").strip() for n in scan(folder / "refs")}
    return _RepoFolder(label, folder, cache, snapshots, {n: c for n, c in refs.items() if c})


class CachedRepo:
    def __init__(self, places: Places, remote: Remote) -> None:
        self._revision = remote.revision
        self._repos = [
            _read_repo_folder(cache.label, folder, cache)
            for cache in places.caches
            for folder in repo_dirs(cache, remote)
        ]
        if isinstance(remote, HubRepo) and places.platform_store:
            folders = [places.platform_store]
            for part in remote.repo_id.split("/"):
                folders = [child for folder in folders for child in _children_named(folder, part)]
            self._repos += [_read_repo_folder(PLATFORM_LABEL, folder, None) for folder in folders]
        if isinstance(remote, HubRepo) and remote.subfolder:
            self._repos = [repo for repo in self._repos if repo.label != PLATFORM_LABEL]
            for whole in CachedRepo(places, replace(remote, subfolder=""))._repos:
                inner = {
                    commit: path / remote.subfolder for commit, path in whole.snapshots.items()
                }
                # The whole repo's records list other file names than the subfolder's, so they must
                # not be found.
                self._repos.append(
                    _RepoFolder(whole.label, Path(os.devnull), None, inner, whole.refs)
                )

    def named_commits(self) -> list[str]:
        """Returns the commits that are known to be the revision.

        A commit that is baked into the image comes first, and then the most recently recorded one.
        """
        revision = self._revision
        if COMMIT.fullmatch(revision):
            return [revision]
        repos = sorted(
            self._repos, key=lambda repo: (repo.label != "image", repo.ref_age(revision))
        )
        found = [repo.refs[revision] for repo in repos if revision in repo.refs]
        found += [revision for repo in repos if revision in repo.snapshots]
        if not found and re.fullmatch(r"[0-9a-f]{7,}", revision):
            matches = {c for repo in repos for c in repo.snapshots if c.startswith(revision)}
            found = list(matches) if len(matches) == 1 else []
        return list(dict.fromkeys(found))

    def unnamed_commits(self) -> list[str]:
        """Returns the snapshots that no ref points to.

        They may be used only for the default branch.
        """
        if self._revision != DEFAULT_REVISION:
            return []
        explained = {commit for repo in self._repos for commit in repo.refs.values()}
        found = [
            commit
            for repo in self._repos
            if DEFAULT_REVISION not in repo.refs
            for commit in repo.snapshots
            if commit not in explained and COMMIT.fullmatch(commit)
        ]
        return list(dict.fromkeys(found))

    def copies(self, commit: str, expected: Collection[str] = ()) -> list[Copy]:
        """Returns the commit's copies: the one in the image first, and then the most complete."""
        copies = []
        for repo in self._repos:
            folder = repo.snapshot(commit)
            names = scan(folder, expected) if folder else None
            if folder and names:
                copies.append(Copy(repo.label, folder, names, repo.cache))
        if not COMMIT.fullmatch(commit):
            # Two folders called "main" may hold different commits.
            return sorted(copies, key=lambda copy: -len(copy.names))[:1]
        return sorted(copies, key=lambda copy: (copy.label != "image", -len(copy.names)))

    def describe_copies(self) -> list[dict[str, object]]:
        """Lists every snapshot of the repo, for `doctor`."""
        return [
            {
                "label": repo.label,
                "path": str(folder),
                "commit": commit,
                "refs": sorted(name for name, target in repo.refs.items() if target == commit),
                "files": len(scan(folder)),
            }
            for repo in self._repos
            for commit, folder in repo.snapshots.items()
        ]

    def recorded_files(self, commit: str) -> dict[str, RemoteFile]:
        """Returns the commit's files from a saved listing, or {}.

        A listing with digests is preferred.
        """
        if not COMMIT.fullmatch(commit):
            return {}
        found = [
            each.files for repo in self._repos for each in recorded_listings(repo.folder, commit)
        ]
        return max(found, key=lambda files: any(f.digest for f in files.values()), default={})

    def absent(self, commit: str) -> set[str]:
        """Returns the files that huggingface_hub has recorded as not being in the repo."""
        if not COMMIT.fullmatch(commit):
            return set()
        return {name for repo in self._repos for name in scan(repo.folder / ".no_exist" / commit)}
