"""The two places that downloaded files are written to: a Hub cache and a plain folder."""

import contextlib
import errno
import logging
import os
from pathlib import Path
from typing import Protocol

from vllm_worker.store.cache.places import Cache
from vllm_worker.store.cache.snapshots import repo_dirs
from vllm_worker.store.checksum import Checksum
from vllm_worker.store.listing import Listing, RemoteFile, save_listing
from vllm_worker.store.reference import COMMIT, DEFAULT_REVISION, Remote
from vllm_worker.store.rewrites import move_into_place
from vllm_worker.store.verify.damage import find_damage
from vllm_worker.store.verify.fileset import scan
from vllm_worker.store.verify.hashes import FETCH_RECORDS, Hashes, is_text
from vllm_worker.store.verify.markers import RECORDS, Markers, known_file, noted_checksum, stamp_of
from vllm_worker.system.disk import link_atomically, read_text, remove, write_atomically

logger = logging.getLogger(__name__)

_NO_SYMLINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)


class Destination(Protocol):
    root: Path
    scratch: Path  # for unfinished files; on the same file system as their final place
    leases: Path

    def holds(self, file: RemoteFile) -> bool:
        """Whether the file is here already, with no known damage."""

    def publish(self, file: RemoteFile, verified: Path) -> None:
        """Moves a finished download to its final place."""

    def mark_verified(self, file: RemoteFile, checksum: Checksum) -> None:
        """Notes that the file's checksum was right, so that later starts need not hash it."""

    def path_of(self, file: RemoteFile) -> Path: ...


class CacheDestination:
    """One commit of one repo, in a folder with huggingface_hub's cache layout."""

    def __init__(self, cache: Cache, remote: Remote, listing: Listing, markers: Markers) -> None:
        self._hashes = Hashes(markers, listing.files)
        name = f"models--{remote.name}"
        existing = repo_dirs(cache, remote)
        existing.sort(key=lambda folder: not (folder / "snapshots" / listing.commit).exists())
        self._repo = existing[0] if existing else cache.root / name
        self._snapshot = self._repo / "snapshots" / listing.commit
        self._revision, self._listing = remote.revision, listing
        self.root = cache.root
        self.scratch = self._repo / "blobs"
        self.leases = cache.root / ".locks" / name.lower()

    def open(self) -> None:
        """Creates the snapshot's folder and saves the listing."""
        self._snapshot.mkdir(parents=True, exist_ok=True)
        save_listing(self._repo, self._listing)
        if self._revision != DEFAULT_REVISION:
            # Without a ref that points to it, this snapshot would later be taken for the default
            # branch.
            write_atomically(self._repo / "refs" / self._listing.commit, self._listing.commit)

    def record_revision(self) -> None:
        if not COMMIT.fullmatch(self._revision):
            write_atomically(self._repo / "refs" / self._revision, self._listing.commit)

    def lacking(self, files: list[RemoteFile]) -> list[RemoteFile]:
        """Returns those of the files that are absent or damaged here."""
        return [
            file
            for file in files
            if find_damage(file.name, self.path_of(file), file.size)
            or self._hashes.is_changed(file.name, self._hashes.in_cache(self._snapshot, file.name))
        ]

    def holds(self, file: RemoteFile) -> bool:
        """If another commit has a blob with the same content, links to it and returns True."""
        if not self.lacking([file]):
            return True
        if find_damage(file.name, self.scratch / file.blob, file.size):
            return False
        self._keep_edit(file)
        self._link(file)
        return not self.lacking([file])

    def publish(self, file: RemoteFile, verified: Path) -> None:
        self._keep_edit(file)
        if _takes_links(verified.parent):
            move_into_place(verified, self.scratch / file.blob)
            self._link(file)
        else:  # no blob is made, because a waiting worker would try to move it too
            self.path_of(file).parent.mkdir(parents=True, exist_ok=True)
            move_into_place(verified, self.path_of(file))

    def mark_verified(self, file: RemoteFile, checksum: Checksum) -> None:
        known = known_file(self.path_of(file), checksum, self._repo, file.blob)
        self._hashes.markers.note_fetched(known)

    def path_of(self, file: RemoteFile) -> Path:
        return self._snapshot / file.name

    def _keep_edit(self, file: RemoteFile) -> None:
        """Saves a copy of a text file that is about to be replaced, since someone may have edited
        it.
        """
        path = self.path_of(file)
        kept = self._repo / RECORDS / "replaced" / self._listing.commit / file.name
        if not is_text(file.name) or find_damage(file.name, path):
            return
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            if not kept.exists() or kept.read_bytes() != content:
                write_atomically(kept, content)
                logger.warning("%s differs from its source's, and is kept as %s.", path, kept)

    def _link(self, file: RemoteFile) -> None:
        blob, pointer = self.scratch / file.blob, self._snapshot / file.name
        try:
            link_atomically(pointer, os.path.relpath(blob, pointer.parent))
        except OSError as error:
            if error.errno not in _NO_SYMLINKS:
                raise
            move_into_place(blob, pointer)


def _takes_links(private_folder: Path) -> bool:
    try:
        (private_folder / "link").symlink_to("nothing")
    except OSError as error:
        if error.errno not in _NO_SYMLINKS:
            raise
        return False
    return True


class FolderDestination:
    """A folder of plain files.

    A hidden record names each file's blob. It distinguishes the current file from an older one of
    the same size.
    """

    def __init__(self, folder: Path) -> None:
        self.root = folder
        self.scratch = self.leases = folder / RECORDS
        self._records = folder / FETCH_RECORDS

    def holds(self, file: RemoteFile) -> bool:
        recorded = read_text(self._records / file.name) == file.blob
        return recorded and not find_damage(file.name, self.root / file.name, file.size)

    def publish(self, file: RemoteFile, verified: Path) -> None:
        path = self._inside(file.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        move_into_place(verified, path)
        self.record(file)

    def path_of(self, file: RemoteFile) -> Path:
        return self.root / file.name

    def record(self, file: RemoteFile) -> None:
        write_atomically(self._records / file.name, file.blob)

    def forget(self, file: RemoteFile) -> None:
        remove(self._records / file.name)

    def mark_verified(self, file: RemoteFile, checksum: Checksum) -> None:
        Markers().note_fetched(known_file(self.path_of(file), checksum, self.root, file.blob))

    def is_verified(self, file: RemoteFile) -> bool:
        checksum = noted_checksum(self.root, file.blob)
        if not checksum:
            return False
        known = known_file(self.path_of(file), checksum, self.root, file.blob)
        return Markers().recall(known, stamp_of(known.path)) is True

    def drop_outdated(self, wanted: list[RemoteFile]) -> None:
        """Removes the files that an earlier run fetched from another revision."""
        current = {file.name: file.blob for file in wanted}
        for name in scan(self._records):
            if read_text(self._records / name) != current.get(name):
                self._inside(name).unlink(missing_ok=True)
                remove(self._records / name)

    def _inside(self, name: str) -> Path:
        path = self.root / name
        if not path.parent.resolve().is_relative_to(self.root.resolve()):
            raise OSError(errno.EXDEV, f"{path.parent} is a link that leads out of the folder")
        return path
