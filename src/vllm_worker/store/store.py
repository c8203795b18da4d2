"""A model reference in, a complete and checked folder out."""

import json
import logging
import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_worker.disk import nearest_existing
from vllm_worker.errors import WorkerError
from vllm_worker.store.cache.destination import CacheDestination
from vllm_worker.store.cache.places import Cache, Places
from vllm_worker.store.download.selection import is_bulk
from vllm_worker.store.download.source import Access
from vllm_worker.store.download.transfer import Transfer, check_room, disk_error
from vllm_worker.store.listing import RemoteFile
from vllm_worker.store.needs import Needs
from vllm_worker.store.plan import Plan
from vllm_worker.store.planning import consult_source, look_again, plan_from_disk, with_promises
from vllm_worker.store.reference import COMMIT, Folder, Reference, Remote, parse_reference
from vllm_worker.store.verdict import plan_error, warnings_of
from vllm_worker.store.verify.remote_code import CODE_CONFIGS
from vllm_worker.store.verify.weights import is_weight
from vllm_worker.store.view import VIEWS, build_view, fingerprint

logger = logging.getLogger(__name__)

_SDK_RESERVE = 0.10


@dataclass(frozen=True)
class Resolved:
    path: Path
    identity: str
    config: dict[str, Any]
    weight_files: list[Path]
    has_chat_template: bool
    report: dict[str, Any]


@dataclass(frozen=True)
class Prepared:
    """Everything but the bulk is on disk and sound."""

    plan: Plan
    code: dict[str, Plan]  # other repos whose Python files the model names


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

    def prepare(self, reference: Reference, needs: Needs, origin: Remote | None = None) -> Prepared:
        plan = self._fetch_small(self.plan(reference, needs, origin))
        code = {repo: self._fetch_small(each) for repo, each in self.plan_code(plan).items()}
        for code_plan in code.values():
            self._record(code_plan)
        return Prepared(plan, code)

    def complete(self, prepared: Prepared) -> Prepared:
        plan = prepared.plan
        if plan.missing:
            # The main weights come last, so that a copy that has them has everything.
            main = set(plan.findings.weights)
            self._fetch(plan, [file for file in plan.missing if file.name not in main])
            self._fetch(plan, [file for file in plan.missing if file.name in main])
            plan = look_again(plan, self.places)
            if error := plan_error(plan):
                raise error
        self._record(plan)
        for warning in warnings_of(plan):
            logger.warning("%s: %s", plan.reference, warning)
        return replace(prepared, plan=plan)

    def resolve(self, reference: Reference, needs: Needs, origin: Remote | None = None) -> Resolved:
        return self.present(self.complete(self.prepare(reference, needs, origin)))

    def present(self, prepared: Prepared) -> Resolved:
        plan = prepared.plan
        files, findings = plan.files, plan.findings
        links = {n: path for n in sorted(files.names - findings.hidden) if (path := files.path(n))}
        for code in prepared.code.values():
            links |= {name: path for name in code.findings.used if (path := code.files.path(name))}
        texts = _edited_configs(plan)
        try:
            version = plan.commit or ""
            if isinstance(plan.reference, Folder) or not COMMIT.fullmatch(version):
                content = findings.used | {n for n in links if is_weight(n) and "/" not in n}
                version = fingerprint({name: links[name] for name in content & links.keys()})
            version += "".join(f"-{str(code.commit)[:8]}" for code in prepared.code.values())
            version += "-built-in" if findings.built_in_instead else ""
            view = self.places.local_dir / VIEWS / plan.needs.role / plan.reference.name / version
            view = self._link(plan, view, links, texts)
        except OSError as error:
            raise disk_error(str(plan.reference), 0, {str(error.filename): error}) from error
        holders = Counter(holder.label for name in links if (holder := files.holder(name)))
        summary = ", ".join(f"{count} from {label}" for label, count in holders.items())
        logger.info("%s %s at %s: files %s", plan.needs.role, plan.reference, version[:12], summary)
        return Resolved(
            path=view,
            identity=f"{plan.reference.name}@{version}",
            config=findings.config,
            weight_files=[links[name] for name in findings.weights],
            has_chat_template=findings.has_chat_template,
            report={
                "role": plan.needs.role,
                "name": str(plan.reference),
                "revision": plan.remote.revision if plan.remote else None,
                "commit": plan.commit,
                "from_cache": plan.remote is plan.reference and not plan.followed,
                "path": str(view),
                "sources": {n: h.label for n in links if (h := files.holder(n))},
            },
        )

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

    def _link(self, plan: Plan, view: Path, links: dict[str, Path], texts: dict[str, str]) -> Path:
        try:
            build_view(view, links, texts)
        except OSError as error:
            if len(plan.files.copies) > 1 or texts or plan.findings.hidden:
                raise
            logger.warning("Cannot write %s (%s); using the files in place.", view, error.strerror)
            return plan.files.copies[0].folder
        return view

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

    def _fetch(self, plan: Plan, files: list[RemoteFile]) -> None:
        by_home: dict[Cache | None, list[RemoteFile]] = {}
        for file in files:
            damaged_in = (c.cache for c in plan.files.copies if c.cache and file.name in c.names)
            home = next((c for c in damaged_in if self.places.can_write(c.root)), None)
            by_home.setdefault(home, []).append(file)
        for home, group in by_home.items():
            targets = dict.fromkeys(filter(None, [home, *self.places.writable_targets()]))
            self._fetch_to_first(plan, group, list(targets))

    def _fetch_to_first(self, plan: Plan, files: list[RemoteFile], targets: list[Cache]) -> None:
        assert plan.source and plan.remote and plan.listing
        subject = str(plan.remote)
        transfer = Transfer(plan.source, subject, plan.listing.commit, self._access)
        failures: dict[str, OSError] = {}
        for cache in targets:
            destination = CacheDestination(cache, plan.remote, plan.listing)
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
            destination = CacheDestination(cache, plan.remote, plan.listing)
            try:
                destination.open()
                if plan.followed:
                    destination.record_revision()
                return
            except OSError as error:
                logger.warning("Cannot write to %s: %s", cache.root, error.strerror or error)


def _edited_configs(plan: Plan) -> dict[str, str]:
    """Configs whose auto_map must not send transformers after missing files or to the network."""
    findings, texts = plan.findings, {}
    for name in CODE_CONFIGS if findings.built_in_instead or findings.foreign_code else ():
        content = plan.files.mapping(name)
        if "auto_map" not in content:
            continue
        if name in findings.built_in_instead:
            del content["auto_map"]
        else:
            entries = json.dumps(content["auto_map"])
            for repo in findings.foreign_code:
                entries = entries.replace(f'"{repo}--', '"')
            content["auto_map"] = json.loads(entries)
        texts[name] = json.dumps(content, indent=2)
    return texts
