"""Makes a Plan from the disks and, where they fall short, the source. Writes nothing."""

import contextlib
import json
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.store.cache.places import Places
from vllm_worker.store.cache.snapshots import CachedRepo
from vllm_worker.store.download.retries import retrying
from vllm_worker.store.download.selection import follow_index, only_gguf, select_files
from vllm_worker.store.download.source import Access, Source, matches
from vllm_worker.store.download.source_choice import open_source
from vllm_worker.store.inventory import Plan
from vllm_worker.store.listing import Listing, RemoteFile
from vllm_worker.store.needs import Fault, Needs
from vllm_worker.store.reference import COMMIT, Folder, Reference, Remote, gguf_refusal
from vllm_worker.store.verify.check import check_files
from vllm_worker.store.verify.fileset import Copy, FileSet, scan
from vllm_worker.store.verify.hashes import CHANGED, Hashes
from vllm_worker.store.verify.markers import Markers
from vllm_worker.store.verify.origin import check_same_weights
from vllm_worker.store.verify.weights import is_weight
from vllm_worker.system.text import parse_loose_json

_LARGEST_CONFIG_BYTES = 2**25
_MAIN_WEIGHTS = (".safetensors", ".bin")


def plan_from_disk(
    reference: Reference, needs: Needs, places: Places, origin: Remote | None = None
) -> Plan:
    folder, remote = None, origin
    if isinstance(reference, Folder):
        folder = Copy("folder", reference.path, scan(reference.path), pristine=False)
        remote = origin or reference.snapshot_of
    else:
        remote = reference
    files = FileSet([folder] if folder else [], hashes=Hashes(Markers(places.local_dir)))
    found = check_files(files, needs, reference.name)
    plan = Plan(
        reference=reference,
        needs=needs,
        folder=folder,
        remote=None if folder and (not found.faults or found.refused) else remote,
        wants_weights=not found.weights or any(is_weight(fault.name) for fault in found.faults),
        files=files,
        findings=found,
    )
    if plan.remote:
        plan = _choose_cached(plan, CachedRepo(places, plan.remote))
        _refuse_to_mix(plan)
    return plan


def consult_source(plan: Plan, places: Places, access: Access, refresh: bool) -> Plan:
    """Ask the Hub or the bucket, but only if what lies on disk does not do."""
    if not (remote := plan.remote):
        return plan
    refresh = refresh and not COMMIT.fullmatch(remote.revision)
    if plan.commit and not refresh and (plan.findings.refused or not plan.findings.faults):
        return plan
    try:
        source = open_source(remote, access)
        listing, followed = _list(source, remote, None if refresh else plan.commit)
    except WorkerError as error:
        return replace(plan, obstacle=error)
    if plan.needs.weights and plan.wants_weights and only_gguf(listing.files):
        raise gguf_refusal(remote)
    plan = look_again(replace(plan, source=source, listing=listing, followed=followed), places)
    _refuse_to_mix(plan)
    return plan


def look_again(plan: Plan, places: Places) -> Plan:
    assert plan.remote and plan.listing
    listing = plan.listing
    expected = listing.files.keys() & plan.files.names.union(file.name for file in plan.missing)
    plan = _at_commit(plan, CachedRepo(places, plan.remote), listing.commit, expected)
    return replace(plan, missing=_still_missing(plan, listing))


def with_promises(plan: Plan) -> Plan:
    """Has as its findings the faults that will remain once the missing files have come."""
    if not plan.missing:
        return plan
    promised = [file.name for file in plan.missing]
    files = FileSet(
        plan.files.copies, sizes=plan.files.sizes, promised=promised, hashes=plan.files.hashes
    )
    return replace(plan, findings=check_files(files, plan.needs, plan.reference.name))


def _at_commit(plan: Plan, cached: CachedRepo, commit: str, expected: Collection[str] = ()) -> Plan:
    copies = cached.copies(commit, expected)
    listed = plan.listing.files if plan.listing else cached.recorded_files(commit)
    sizes = {name: file.size for name, file in listed.items()} if listed or plan.listing else None
    hashes = replace(plan.files.hashes, listed={n: f for n, f in listed.items() if f.digest})
    if not plan.wants_weights:
        # The origin's weights must not displace, or be loaded along with, the folder's own.
        copies = [replace(c, names=frozenset(filter(_not_weights, c.names))) for c in copies]
    own = [plan.folder] if plan.folder else []
    files = FileSet([*own, *copies], sizes=sizes, absent=cached.absent(commit), hashes=hashes)
    findings = check_files(files, plan.needs, plan.reference.name)
    plan = replace(plan, commit=commit, files=files, findings=findings)
    # The check asks for no file that only the model's own code opens.
    for name in sorted(needed_names(plan) - findings.used):
        if files.problem(name) == CHANGED:
            findings.faults.append(Fault(name, CHANGED, fallback="Starting without it."))
    return plan


def needed_names(plan: Plan) -> set[str]:
    """The files on disk that the engine may read: those that a download would have brought."""
    sizes, findings = plan.files.sizes or {}, plan.findings
    on_disk = {name: RemoteFile(name, sizes.get(name, 0), "", "") for name in plan.files.names}
    chosen = select_files(Listing("", on_disk), plan.needs, prefer=[findings.weight_format])
    # Which of the weights at the top make the model, the check knows better.
    extras = {f.name for f in chosen if "/" in f.name or not f.name.endswith(_MAIN_WEIGHTS)}
    return (findings.used | extras) - findings.hidden


def _choose_cached(plan: Plan, cached: CachedRepo) -> Plan:
    named = []
    for commit in filter(cached.copies, cached.named_commits()):
        named.append(_at_commit(plan, cached, commit))
        if not named[-1].findings.faults:
            break
    if usable := [each for each in named if not each.findings.blocking]:
        return usable[0]
    unnamed = [_at_commit(plan, cached, c) for c in cached.unnamed_commits() if cached.copies(c)]
    guesses = [each for each in unnamed if not each.findings.blocking]
    if len(guesses) > 1:
        return replace(plan, ambiguous=tuple(str(each.commit) for each in guesses))
    if guesses:
        return guesses[0]
    # A snapshot named after its branch has no commit at which it could be completed.
    partial = [each for each in named if COMMIT.fullmatch(each.commit or "")]
    partial = partial or (unnamed if len(unnamed) == 1 else [])
    return max(partial, key=lambda each: len(each.files.names), default=plan)


def _list(source: Source, remote: Remote, cached_commit: str | None) -> tuple[Listing, bool]:
    """Also returns whether the listing is of what the revision means today."""
    if cached_commit and COMMIT.fullmatch(cached_commit):
        try:
            listing = source.list(cached_commit)
            return listing, listing.commit != cached_commit
        except WorkerError as error:
            # A squashed history loses the cached commit. The branch is then fetched anew.
            if error.code != Code.REVISION_NOT_FOUND or cached_commit == remote.revision:
                raise
    return source.list(remote.revision), True


def _still_missing(plan: Plan, listing: Listing) -> list[RemoteFile]:
    needs = plan.needs if plan.wants_weights else replace(plan.needs, weights=False)
    chosen = select_files(listing, needs, prefer=[plan.findings.weight_format])
    names = {file.name for file in follow_index(chosen, listing, plan.files, needs)}
    # Whatever the check asks for by name is fetched, even if no rule above would choose it.
    asked_for = {
        fault.name
        for fault in plan.findings.faults
        if not is_weight(fault.name) or "/" in fault.name or fault.problem == CHANGED
    }
    names |= asked_for & listing.files.keys()
    return [listing.files[name] for name in sorted(names) if plan.files.problem(name)]


def _refuse_to_mix(plan: Plan) -> None:
    def proof(name: str, path: Path) -> bool | None:
        if plan.source and plan.listing and name in plan.listing.files:
            return matches(plan.source, plan.listing.files[name], path)
        return None

    if plan.folder and plan.wants_weights and plan.commit:
        check_same_weights(plan.files, f"{plan.remote} at {plan.commit}", proof)


def _not_weights(name: str) -> bool:
    return not is_weight(name) and not name.endswith(".index.json")


def read_config(plan: Plan, name: str) -> dict[str, Any]:
    """From disk, or else from the source, with nothing written. Empty if neither has it."""
    if plan.files.path(name) or not (plan.source and plan.listing):
        return plan.files.mapping(name)
    source, commit, file = plan.source, plan.listing.commit, plan.listing.files.get(name)
    if file is None or not 0 < file.size <= _LARGEST_CONFIG_BYTES:
        return {}
    data = retrying(lambda: b"".join(source.read(file, commit, 0, file.size)))
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return dict(parse_loose_json(data))
    return {}


def with_remote_config(plan: Plan) -> Plan:
    """Also judges a config that is yet to be fetched, from a copy that does not last."""
    coming = [file.name for file in plan.missing]
    if not plan.needs.config or "config.json" not in coming:
        return plan
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(read_config(plan, "config.json")))
        copy = Copy("source", Path(folder), frozenset({"config.json"}), pristine=False)
        coming.remove("config.json")
        sizes = {
            name: size for name, size in (plan.files.sizes or {}).items() if name != "config.json"
        }
        files = FileSet(
            [copy, *plan.files.copies], sizes=sizes, promised=coming, hashes=plan.files.hashes
        )
        return replace(plan, findings=check_files(files, plan.needs, plan.reference.name))
