"""A model reference in, a complete and checked folder out."""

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
from vllm_worker.store.inventory import Plan, Prepared
from vllm_worker.store.listing import RemoteFile
from vllm_worker.store.needs import Needs
from vllm_worker.store.reference import Reference, Remote, parse_reference
from vllm_worker.store.survey import consult_source, look_again, plan_from_disk, with_promises
from vllm_worker.store.verdict import plan_error, warnings_of
from vllm_worker.system.disk import nearest_existing

logger = logging.getLogger(__name__)

_SDK_RESERVE = 0.10


class Arrival(Protocol):
    def begin(self, prepared: Prepared, /) -> None: ...
    def land(self, file: RemoteFile, path: Path, /) -> None: ...


Landed = Callable[[RemoteFile, Path], None]


def _ignore(file: RemoteFile, path: Path) -> None:
    pass


class Store:
    def __init__(self, places: Places, access: Access, *, refresh: bool = False) -> None:
        self.places, self._access, self._refresh = places, access, refresh

    def plan(self, reference: Reference, needs: Needs, origin: Remote | None = None) -> Plan:
        plan = plan_from_disk(reference, needs, self.places, origin)
        return consult_source(plan, self.places, self._access, self._refresh)

    def plan_code(self, plan: Plan) -> dict[str, Plan]:
        plans = {}
        for repo, modules in plan.findings.foreign_code.items():
            needs = Needs("code", weights=False, modules=tuple(sorted(modules)))
            reference = parse_reference(f"hf://{repo}", plan.needs.code_revision)
            plans[repo] = self.plan(reference, needs)
        return plans

    def prepare(self, plan: Plan) -> Prepared:
        plan = self._fetch_small(plan)
        code = {repo: self._fetch_small(each) for repo, each in self.plan_code(plan).items()}
        for code_plan in code.values():
            self._record(code_plan)
        return Prepared(plan, code)

    def complete(self, prepared: Prepared, early: Arrival | None = None) -> Prepared:
        """`early` is told of the main weights before they are fetched, and as each file lands."""
        plan = prepared.plan
        if plan.missing:
            # The main weights come last, so that a copy that has them has everything.
            main = [file for file in plan.missing if file.name in plan.findings.weights]
            self._fetch(plan, [file for file in plan.missing if file not in main])
            if early and main:
                plan = with_promises(look_again(plan, self.places))
                early.begin(replace(prepared, plan=plan))
            self._fetch(plan, main, early.land if early else _ignore)
            plan = look_again(plan, self.places)
            if error := plan_error(plan):
                raise error
        self._record(plan)
        for warning in warnings_of(plan):
            logger.warning("%s: %s", plan.reference, warning)
        return replace(prepared, plan=plan)

    def resolve(self, reference: Reference, needs: Needs, origin: Remote | None = None) -> Resolved:
        def attempt() -> Prepared:
            prepared = self.complete(self.prepare(self.plan(reference, needs, origin)))
            Audit([prepared]).run()
            return prepared

        return self.present(mending(attempt))

    def present(self, prepared: Prepared, stand_ins: Mapping[str, bytes] = {}) -> Resolved:
        return present(prepared, self.places.local_dir, stand_ins)

    def lack_of_room(self, plan: Plan) -> WorkerError | None:
        """The error that fetching would end in, as far as free space tells."""
        size = sum(file.size for file in plan.missing)
        failures: dict[str, OSError] = {}
        for cache in self.places.writable_targets():
            try:
                check_room(cache.root, size, self._reserve(cache, fallback=bool(failures)))
                return None
            except OSError as error:
                failures[f"{cache.label} ({cache.root})"] = error
        return disk_error(str(plan.remote), size, failures) if size else None

    def _fetch_small(self, plan: Plan) -> Plan:
        # A second round brings what the files of the first one name, such as imported modules.
        fetched: set[RemoteFile] = set()
        while small := [f for f in plan.missing if not is_bulk(f) and f not in fetched]:
            try:
                self._fetch(plan, small)
            except WorkerError as error:
                if plan.findings.blocking:
                    raise
                return replace(plan, obstacle=error, missing=[])
            fetched.update(small)
            plan = look_again(plan, self.places)
        # What arrived with the right checksum and is still unsound is broken at the source.
        plan = with_promises(replace(plan, missing=[f for f in plan.missing if f not in fetched]))
        if failure := plan_error(plan):
            raise failure
        return plan

    def _fetch(self, plan: Plan, files: list[RemoteFile], on_landed: Landed = _ignore) -> None:
        by_home: dict[Cache | None, list[RemoteFile]] = {}
        for file in files:
            damaged_in = (c.cache for c in plan.files.copies if c.cache and file.name in c.names)
            home = next((c for c in damaged_in if self.places.can_write(c.root)), None)
            by_home.setdefault(home, []).append(file)
        for home, group in by_home.items():
            targets = dict.fromkeys(filter(None, [home, *self.places.writable_targets()]))
            self._fetch_to_first(plan, group, list(targets), on_landed)

    def _fetch_to_first(
        self, plan: Plan, files: list[RemoteFile], targets: list[Cache], on_landed: Landed
    ) -> None:
        assert plan.source and plan.remote and plan.listing
        subject = str(plan.remote)
        transfer = Transfer(plan.source, subject, plan.listing.commit, self._access, on_landed)
        failures: dict[str, OSError] = {}
        for cache in targets:
            destination = CacheDestination(
                cache, plan.remote, plan.listing, plan.files.hashes.markers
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
        """The SDK refuses to start with less than a tenth of the container's disk free."""
        if cache.root.is_relative_to(self.places.local_dir):
            return _SDK_RESERVE if fallback or self.places.on_platform else 0
        on_root_disk = nearest_existing(cache.root).stat().st_dev == os.stat("/").st_dev
        return _SDK_RESERVE if on_root_disk and self.places.on_platform else 0

    def _record(self, plan: Plan) -> None:
        """Note what the source said, so that the next start need not ask."""
        if not plan.remote or not plan.listing or plan.obstacle:
            return
        for cache in self.places.writable_targets():
            destination = CacheDestination(
                cache, plan.remote, plan.listing, plan.files.hashes.markers
            )
            try:
                destination.open()
                if plan.followed:
                    destination.record_revision()
                return
            except OSError as error:
                logger.warning("Cannot write to %s: %s", cache.root, error.strerror or error)
