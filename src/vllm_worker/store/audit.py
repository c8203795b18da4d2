"""Verifies the checksums of a model's files, possibly while the engine is loading them.

A file is skipped if a marker shows that it was verified and has not changed since. See
verify/markers.py.
"""

import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.download.transfer import loading_order
from vllm_worker.store.inventory import Inventory, Prepared
from vllm_worker.store.needs import Fault, faults_error
from vllm_worker.store.rewrites import Sighting, sight
from vllm_worker.store.survey import needed_names
from vllm_worker.store.verify.hashes import CHANGED, FETCH_RECORDS, HUB_RECORDS
from vllm_worker.store.verify.markers import KnownFile, Stamp, stamp_of
from vllm_worker.system.disk import format_size

logger = logging.getLogger(__name__)
T = TypeVar("T")

MENDING_ROUNDS = 3  # each round can rule out one more copy of a file
_STREAMS = 8


class ChangedFiles(WorkerError):
    """Files are damaged, or changed while they were read. An engine that read them must be stopped.

    The next survey treats a file with a wrong checksum as damaged, and fetches it again.
    """


@dataclass(frozen=True)
class _Entry:
    inventory: Inventory
    name: str
    file: KnownFile
    stamp: Stamp
    sighting: Sighting | None  # set only for a file that must be hashed
    is_sound: bool | None  # what the markers say; None if they do not know

    @property
    def path(self) -> Path:
        return self.inventory.files.path(self.name) or self.file.path


class Audit:
    def __init__(self, prepared: Iterable[Prepared]) -> None:
        """Create it before the engine opens any file, so that a later change is noticed.

        Raises WorkerError if a marker already shows that a file is damaged.
        """
        inventories = [
            inventory for each in prepared for inventory in (each.inventory, *each.code.values())
        ]
        wanted = [
            (each, name)
            for each in inventories
            for name in sorted(needed_names(each), key=loading_order)
        ]
        with ThreadPoolExecutor(_STREAMS) as pool:
            entries = list(filter(None, pool.map(lambda pair: _look_up(*pair), wanted)))
        _refuse([entry for entry in entries if entry.is_sound is False])
        self._pending = [entry for entry in entries if entry.is_sound is None]

    @property
    def unread(self) -> dict[Path, int]:
        """The files that `run` reads, with their sizes."""
        return {entry.file.path: entry.stamp.size for entry in self._pending}

    def run(self, memory: int | None = None) -> None:
        """Hashes the files in the order in which the engine loads them.

        It reads no more files at once than fit in `memory` bytes of page cache, so that the engine
        need not read them from disk again.
        """
        if not self._pending:
            return
        started, sizes = time.monotonic(), self.unread.values()
        at_once = min(_STREAMS, os.cpu_count() or 1, len(sizes))
        if memory is not None and sum(sizes) > memory:
            at_once = max(1, min(at_once, memory // max(1, *sizes)))
        readers = max(2, _STREAMS // at_once)
        with ThreadPoolExecutor(at_once) as pool:
            verdicts = list(pool.map(lambda entry: _judge(entry, readers), self._pending))
        seconds = time.monotonic() - started
        logger.info(
            "hashed %d file(s), %s, in %.1f s", len(sizes), format_size(sum(sizes)), seconds
        )
        judged = list(zip(self._pending, verdicts, strict=True))
        _refuse([entry for entry, is_sound in judged if is_sound is False])
        replaced = [entry.path for entry, is_sound in judged if is_sound is None]
        if replaced:
            raise _changed(replaced, "was replaced, or could not be read, while it was hashed")


def sight_files(inventory: Inventory) -> list[Sighting]:
    """Records the state of each file. Call it before the files are hashed or loaded."""
    files = inventory.files

    def look(name: str) -> Sighting | None:
        holder = files.holder(name)
        # Unused files in a user's folder are left out, because a training run may be writing its
        # logs there.
        if not holder or not (holder.is_download or name in inventory.findings.used):
            return None
        known = files.known(holder, name)
        return sight(holder.folder / name, known.checksum if known else None)

    with ThreadPoolExecutor(_STREAMS) as pool:
        return list(filter(None, pool.map(look, sorted(needed_names(inventory)))))


def check_unchanged(sightings: Sequence[Sighting]) -> None:
    """Raises ChangedFiles if a file was written to since its sighting. Call it after loading."""
    with ThreadPoolExecutor(_STREAMS) as pool:
        verdicts = list(pool.map(Sighting.still_holds, sightings))
    changed = [s.path for s, holds in zip(sightings, verdicts, strict=True) if not holds]
    if changed:
        raise _changed(changed, "was written to while the engine loaded it")


def mending(attempt: Callable[[], T]) -> T:
    """Calls `attempt` again, up to MENDING_ROUNDS times, while it raises ChangedFiles.

    `attempt` surveys, fetches and audits, so each new round fetches the files that were damaged.
    """
    for _ in range(MENDING_ROUNDS):
        try:
            return attempt()
        except ChangedFiles as error:
            logger.warning("%s", error.message)
    return attempt()


def changed_in_folder(folder: Path, names: Iterable[str]) -> WorkerError:
    """The error for files in a user's folder that no longer match their download.

    They are never fetched again from MODEL_ORIGIN, because the owner may have saved a fine-tune
    over the download.
    """
    hint = (
        "Download it again. If you changed it on purpose, make it a plain file, not a link, and"
        f" delete {FETCH_RECORDS.parent} and {HUB_RECORDS} in the folder."
    )
    faults = [Fault(name, CHANGED) for name in names]
    return faults_error(f"{folder} cannot be used", faults, hint, Blame.DEPLOYMENT)


def _look_up(inventory: Inventory, name: str) -> _Entry | None:
    holder = inventory.files.holder(name)
    file = inventory.files.known(holder, name) if holder else None
    if not file:
        return None
    try:
        stamp = stamp_of(file.path)
    except OSError:
        stamp = Stamp(0, 0, 0)  # reading it will fail
    is_sound = inventory.files.hashes.markers.recall(file, stamp)
    sighting = sight(file.path) if is_sound is None else None
    return _Entry(inventory, name, file, stamp, sighting, is_sound)


def _judge(entry: _Entry, readers: int) -> bool | None:
    """Whether the file has the right checksum.

    Returns None if it could not be read or changed meanwhile, because the engine may then have read
    different bytes.
    """
    file = entry.file
    try:
        is_sound = file.checksum.fits(file.path, readers)
    except OSError as error:
        logger.warning("Cannot read %s: %s", file.path, error.strerror)
        return None
    if not (entry.sighting and entry.sighting.is_like(sight(file.path))):
        return None
    entry.inventory.files.hashes.markers.note(file, entry.stamp, is_sound=is_sound)
    return is_sound


def _refuse(changed: list[_Entry]) -> None:
    for entry in changed:
        holder = entry.inventory.files.holder(entry.name)
        if holder and not holder.is_download:
            names = [other.name for other in changed if other.inventory is entry.inventory]
            raise changed_in_folder(holder.folder, names)
    if changed:
        raise _changed([entry.path for entry in changed], CHANGED)


def _changed(paths: list[Path], problem: str) -> ChangedFiles:
    message = f"{paths[0]} {problem}."
    others = len(set(paths)) - 1
    if others:
        message += f" The same goes for {others} more."
    hint = "Check the disk, and that nothing else writes to the file."
    return ChangedFiles(Code.MODEL_INCOMPLETE, message, hint, Blame.HOST)
