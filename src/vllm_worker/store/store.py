"""Turns a reference to a model into a complete and verified folder for the engine."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from vllm_worker.errors import WorkerError
from vllm_worker.store.audit import Audit, mending
from vllm_worker.store.cache.destination import CacheDestination
from vllm_worker.store.cache.places import Cache, Places
from vllm_worker.store.download.selection import is_bulk
from vllm_worker.store.download.source import Access
from vllm_worker.store.download.transfer import Transfer, check_room, disk_error
from vllm_worker.store.engine_folder import Resolved, present
from vllm_worker.store.inventory import Inventory, Prepared
from vllm_worker.store.listing import RemoteFile
from vllm_worker.store.needs import Needs
from vllm_worker.store.reference import Reference, Remote, parse_reference
from vllm_worker.store.survey import consult_source, look_again, survey_disks, with_promises
from vllm_worker.store.verdict import inventory_error, warnings_of
from vllm_worker.system.disk import nearest_existing

logger = logging.getLogger(__name__)

_SDK_RESERVE = 0.10


class Arrival(Protocol):
    """Is told about the weights as they are downloaded. See arrival.py."""

    def begin(self, prepared: Prepared, /) -> None: ...
    def land(self, file: RemoteFile, path: Path, /) -> None: ...


Landed = Callable[[RemoteFile, Path], None]


def _ignore(file: RemoteFile, path: Path) -> None:
    pass


class Store:
    """Gets a model ready in four steps: `survey`, `prepare`, `complete` and `present`.

    They are separate so that the caller can refuse a model before its weights are fetched, and can
    start the engine while they are. `resolve` runs them all.
    """

    def __init__(self, places: Places, access: Access, *, refresh: bool = False) -> None:
        self.places, self._access, self._refresh = places, access, refresh

    def survey(self, reference: Reference, needs: Needs, origin: Remote | None = None) -> Inventory:
        """Finds out what is on disk and what must be fetched. It writes nothing."""
        inventory = survey_disks(reference, needs, self.places, origin)
        return consult_source(inventory, self.places, self._access, self._refresh)

    def survey_code(self, inventory: Inventory) -> dict[str, Inventory]:
        """Surveys the other repos whose Python files the model's `auto_map` names."""
        inventories = {}
        for repo, modules in inventory.findings.foreign_code.items():
            needs = Needs("code", weights=False, modules=tuple(sorted(modules)))
            reference = parse_reference(f"hf://{repo}", inventory.needs.code_revision)
            inventories[repo] = self.survey(reference, needs)
        return inventories

    def prepare(self, inventory: Inventory) -> Prepared:
        """Fetches the small files. Raises WorkerError if they show that the model is unusable."""
        inventory = self._fetch_small(inventory)
        code = {repo: self._fetch_small(each) for repo, each in self.survey_code(inventory).items()}
        for code_inventory in code.values():
            self._record(code_inventory)
        return Prepared(inventory, code)

    def complete(self, prepared: Prepared, early: Arrival | None = None) -> Prepared:
        """Fetches the remaining files.

        `early` is told before the main weights are fetched, and again as each of them arrives.
        """
        inventory = prepared.inventory
        if inventory.missing:
            # The main weights are fetched last, so a copy that has them has all the other files
            # too.
            main = [file for file in inventory.missing if file.name in inventory.findings.weights]
            self._fetch(inventory, [file for file in inventory.missing if file not in main])
            if early and main:
                inventory = with_promises(look_again(inventory, self.places))
                early.begin(replace(prepared, inventory=inventory))
            self._fetch(inventory, main, early.land if early else _ignore)
            inventory = look_again(inventory, self.places)
            error = inventory_error(inventory)
            if error:
                raise error
        self._record(inventory)
        for warning in warnings_of(inventory):
            logger.warning("%s: %s", inventory.reference, warning)
        return replace(prepared, inventory=inventory)

    def resolve(self, reference: Reference, needs: Needs, origin: Remote | None = None) -> Resolved:
        """Runs all the steps, and fetches again any file whose checksum is wrong."""

        def attempt() -> Prepared:
            prepared = self.complete(self.prepare(self.survey(reference, needs, origin)))
            Audit([prepared]).run()
            return prepared

        return self.present(mending(attempt))

    def present(self, prepared: Prepared, stand_ins: Mapping[str, bytes] = {}) -> Resolved:
        """Builds the folder that the engine reads."""
        return present(prepared, self.places.local_dir, stand_ins)

    def lack_of_room(self, inventory: Inventory) -> WorkerError | None:
        """Returns the error that the download would end in if no disk has enough free space."""
        size = sum(file.size for file in inventory.missing)
        failures: dict[str, OSError] = {}
        for cache in self.places.writable_targets():
            try:
                check_room(cache.root, size, self._reserve(cache, fallback=bool(failures)))
                return None
            except OSError as error:
                failures[f"{cache.label} ({cache.root})"] = error
        return disk_error(str(inventory.remote), size, failures) if size else None

    def _fetch_small(self, inventory: Inventory) -> Inventory:
        # The files of one round may name more files, such as imported Python modules.
        fetched: set[RemoteFile] = set()
        while small := [f for f in inventory.missing if not is_bulk(f) and f not in fetched]:
            try:
                self._fetch(inventory, small)
            except WorkerError as error:
                if inventory.findings.blocking:
                    raise
                return replace(inventory, obstacle=error, missing=[])
            fetched.update(small)
            inventory = look_again(inventory, self.places)
        # A file that arrived with the right checksum and still fails the check is broken at the
        # source. Fetching it again would not help.
        missing = [file for file in inventory.missing if file not in fetched]
        inventory = with_promises(replace(inventory, missing=missing))
        failure = inventory_error(inventory)
        if failure:
            raise failure
        return inventory

    def _fetch(
        self, inventory: Inventory, files: list[RemoteFile], on_landed: Landed = _ignore
    ) -> None:
        """Fetches the files. A damaged file is replaced in the cache that holds it, if possible."""
        by_home: dict[Cache | None, list[RemoteFile]] = {}
        for file in files:
            damaged_in = (
                c.cache for c in inventory.files.copies if c.cache and file.name in c.names
            )
            home = next((c for c in damaged_in if self.places.can_write(c.root)), None)
            by_home.setdefault(home, []).append(file)
        for home, group in by_home.items():
            targets = dict.fromkeys(filter(None, [home, *self.places.writable_targets()]))
            self._fetch_to_first(inventory, group, list(targets), on_landed)

    def _fetch_to_first(
        self, inventory: Inventory, files: list[RemoteFile], targets: list[Cache], on_landed: Landed
    ) -> None:
        """Fetches the files into the first of the `targets` that can take them."""
        assert inventory.source and inventory.remote and inventory.listing
        subject = str(inventory.remote)
        transfer = Transfer(
            inventory.source, subject, inventory.listing.commit, self._access, on_landed
        )
        failures: dict[str, OSError] = {}
        for cache in targets:
            destination = CacheDestination(
                cache, inventory.remote, inventory.listing, inventory.files.hashes.markers
            )
            try:
                destination.open()
                transfer.run(files, destination, self._reserve(cache, fallback=bool(failures)))
                return
            except OSError as error:
                logger.warning("Cannot fetch to %s: %s", cache.root, error.strerror or error)
                failures[f"{cache.label} ({cache.root})"] = error
                files = destination.lacking(files)
        raise disk_error(subject, sum(file.size for file in files), failures)

    def _reserve(self, cache: Cache, *, fallback: bool) -> float:
        """Returns the share of the cache's disk that must stay free.

        RunPod's SDK refuses to start if less than a tenth of the container's disk is free.
        """
        if cache.root.is_relative_to(self.places.local_dir):
            return _SDK_RESERVE if fallback or self.places.on_platform else 0
        on_root_disk = nearest_existing(cache.root).stat().st_dev == os.stat("/").st_dev
        return _SDK_RESERVE if on_root_disk and self.places.on_platform else 0

    def _record(self, inventory: Inventory) -> None:
        """Saves the source's listing, so that the next start need not ask for it."""
        if not inventory.remote or not inventory.listing or inventory.obstacle:
            return
        for cache in self.places.writable_targets():
            destination = CacheDestination(
                cache, inventory.remote, inventory.listing, inventory.files.hashes.markers
            )
            try:
                destination.open()
                if inventory.followed:
                    destination.record_revision()
                return
            except OSError as error:
                logger.warning("Cannot write to %s: %s", cache.root, error.strerror or error)
