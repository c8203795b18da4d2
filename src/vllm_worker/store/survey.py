"""Builds a model's Inventory from the disks, and asks the source if they are not enough.

Nothing here writes to a cache.
"""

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
from vllm_worker.store.inventory import Inventory
from vllm_worker.store.listing import Listing, RemoteFile
from vllm_worker.store.needs import Fault, Needs
from vllm_worker.store.reference import COMMIT, Folder, Reference, Remote, gguf_refusal
from vllm_worker.store.verify.check import check_files
from vllm_worker.store.verify.fileset import Copy, FileSet, scan
from vllm_worker.store.verify.hashes import CHANGED, Hashes
from vllm_worker.store.verify.markers import Markers
from vllm_worker.store.verify.origin import check_same_weights
from vllm_worker.store.verify.weights import is_weight
from vllm_worker.system.text import parse_json_object

_LARGEST_CONFIG_BYTES = 2**25
_MAIN_WEIGHTS = (".safetensors", ".bin")


def survey_disks(
    reference: Reference, needs: Needs, places: Places, origin: Remote | None = None
) -> Inventory:
    """Looks in the user's folder and in the caches, without using the network."""
    folder, remote = None, origin
    if isinstance(reference, Folder):
        folder = Copy("folder", reference.path, scan(reference.path), pristine=False)
        remote = origin or reference.snapshot_of
    else:
        remote = reference
    files = FileSet([folder] if folder else [], hashes=Hashes(Markers(places.local_dir)))
    found = check_files(files, needs, reference.name)
    inventory = Inventory(
        reference=reference,
        needs=needs,
        folder=folder,
        remote=None if folder and (not found.faults or found.refused) else remote,
        wants_weights=not found.weights or any(is_weight(fault.name) for fault in found.faults),
        files=files,
        findings=found,
    )
    if inventory.remote:
        inventory = _choose_cached(inventory, CachedRepo(places, inventory.remote))
        _refuse_to_mix(inventory)
    return inventory


def consult_source(
    inventory: Inventory, places: Places, access: Access, refresh: bool
) -> Inventory:
    """Asks the Hub or the bucket for its listing, if files are missing or `refresh` is set."""
    remote = inventory.remote
    if not remote:
        return inventory
    refresh = refresh and not COMMIT.fullmatch(remote.revision)
    download_would_help = inventory.findings.faults and not inventory.findings.refused
    if inventory.commit and not refresh and not download_would_help:
        return inventory
    try:
        source = open_source(remote, access)
        listing, followed = _list(source, remote, None if refresh else inventory.commit)
    except WorkerError as error:
        return replace(inventory, obstacle=error)
    if inventory.needs.weights and inventory.wants_weights and only_gguf(listing.files):
        raise gguf_refusal(remote)
    inventory = replace(inventory, source=source, listing=listing, followed=followed)
    inventory = look_again(inventory, places)
    _refuse_to_mix(inventory)
    return inventory


def look_again(inventory: Inventory, places: Places) -> Inventory:
    """Surveys the disks again at the listing's commit, and updates the missing files."""
    assert inventory.remote and inventory.listing
    listing = inventory.listing
    missing = {file.name for file in inventory.missing}
    expected = listing.files.keys() & (inventory.files.names | missing)
    cached = CachedRepo(places, inventory.remote)
    inventory = _at_commit(inventory, cached, listing.commit, expected)
    return replace(inventory, missing=_still_missing(inventory, listing))


def with_promises(inventory: Inventory) -> Inventory:
    """Checks the model as if the missing files had arrived, so that only lasting faults remain."""
    if not inventory.missing:
        return inventory
    promised = [file.name for file in inventory.missing]
    files = FileSet(
        inventory.files.copies,
        sizes=inventory.files.sizes,
        promised=promised,
        hashes=inventory.files.hashes,
    )
    return _checked_against(inventory, files)


def _checked_against(inventory: Inventory, files: FileSet) -> Inventory:
    findings = check_files(files, inventory.needs, inventory.reference.name)
    return replace(inventory, findings=findings)


def _at_commit(
    inventory: Inventory, cached: CachedRepo, commit: str, expected: Collection[str] = ()
) -> Inventory:
    copies = cached.copies(commit, expected)
    listed = inventory.listing.files if inventory.listing else cached.recorded_files(commit)
    sizes = None
    if listed or inventory.listing:
        sizes = {name: file.size for name, file in listed.items()}
    hashes = replace(inventory.files.hashes, listed={n: f for n, f in listed.items() if f.digest})
    if not inventory.wants_weights:
        # The origin's weights must not displace, or be loaded along with, the folder's own.
        copies = [replace(c, names=frozenset(filter(_not_weights, c.names))) for c in copies]
    own = [inventory.folder] if inventory.folder else []
    files = FileSet([*own, *copies], sizes=sizes, absent=cached.absent(commit), hashes=hashes)
    findings = check_files(files, inventory.needs, inventory.reference.name)
    inventory = replace(inventory, commit=commit, files=files, findings=findings)
    # `check_files` does not know the files that only the model's own code opens.
    for name in sorted(needed_names(inventory) - findings.used):
        if files.problem(name) == CHANGED:
            findings.faults.append(Fault(name, CHANGED, fallback="Starting without it."))
    return inventory


def needed_names(inventory: Inventory) -> set[str]:
    """Returns the files on disk that the engine may read: those that a download would fetch."""
    sizes, findings = inventory.files.sizes or {}, inventory.findings
    on_disk = {name: RemoteFile(name, sizes.get(name, 0), "", "") for name in inventory.files.names}
    chosen = select_files(Listing("", on_disk), inventory.needs, prefer=[findings.weight_format])
    # For weight files at the top level, `check_files` knows better which ones are used.
    extras = {f.name for f in chosen if "/" in f.name or not f.name.endswith(_MAIN_WEIGHTS)}
    return (findings.used | extras) - findings.hidden


def _choose_cached(inventory: Inventory, cached: CachedRepo) -> Inventory:
    """Chooses the cached commit to use. A usable one is preferred, then the most complete one."""
    named = []
    for commit in filter(cached.copies, cached.named_commits()):
        named.append(_at_commit(inventory, cached, commit))
        if not named[-1].findings.faults:
            break
    usable = [each for each in named if not each.findings.blocking]
    if usable:
        return usable[0]
    unnamed = [
        _at_commit(inventory, cached, c) for c in cached.unnamed_commits() if cached.copies(c)
    ]
    guesses = [each for each in unnamed if not each.findings.blocking]
    if len(guesses) > 1:
        return replace(inventory, ambiguous=tuple(str(each.commit) for each in guesses))
    if guesses:
        return guesses[0]
    # A snapshot folder that is named after a branch cannot be completed, because its commit is
    # unknown.
    partial = [each for each in named if COMMIT.fullmatch(each.commit or "")]
    partial = partial or (unnamed if len(unnamed) == 1 else [])
    return max(partial, key=lambda each: len(each.files.names), default=inventory)


def _list(source: Source, remote: Remote, cached_commit: str | None) -> tuple[Listing, bool]:
    """Returns the listing, and whether it is of the revision's latest commit."""
    if cached_commit and COMMIT.fullmatch(cached_commit):
        try:
            listing = source.list(cached_commit)
            return listing, listing.commit != cached_commit
        except WorkerError as error:
            # If the repo's history was squashed, the cached commit is gone. The branch is then
            # listed instead.
            if error.code != Code.REVISION_NOT_FOUND or cached_commit == remote.revision:
                raise
    return source.list(remote.revision), True


def _still_missing(inventory: Inventory, listing: Listing) -> list[RemoteFile]:
    needs = inventory.needs if inventory.wants_weights else replace(inventory.needs, weights=False)
    chosen = select_files(listing, needs, prefer=[inventory.findings.weight_format])
    names = {file.name for file in follow_index(chosen, listing, inventory.files, needs)}
    # Whatever the check asks for by name is fetched, even if no rule above would choose it.
    asked_for = {
        fault.name
        for fault in inventory.findings.faults
        if not is_weight(fault.name) or "/" in fault.name or fault.problem == CHANGED
    }
    names |= asked_for & listing.files.keys()
    return [listing.files[name] for name in sorted(names) if inventory.files.problem(name)]


def _refuse_to_mix(inventory: Inventory) -> None:
    """Raises WorkerError if a folder would be completed with the weights of another model."""

    def proof(name: str, path: Path) -> bool | None:
        if inventory.source and inventory.listing and name in inventory.listing.files:
            return matches(inventory.source, inventory.listing.files[name], path)
        return None

    if inventory.folder and inventory.wants_weights and inventory.commit:
        check_same_weights(inventory.files, f"{inventory.remote} at {inventory.commit}", proof)


def _not_weights(name: str) -> bool:
    return not is_weight(name) and not name.endswith(".index.json")


def read_config(inventory: Inventory, name: str) -> dict[str, Any]:
    """Reads a JSON file from disk, or else from the source. Returns {} if neither has it."""
    if inventory.files.path(name) or not (inventory.source and inventory.listing):
        return inventory.files.mapping(name)
    source, commit = inventory.source, inventory.listing.commit
    file = inventory.listing.files.get(name)
    if file is None or not 0 < file.size <= _LARGEST_CONFIG_BYTES:
        return {}
    data = retrying(lambda: b"".join(source.read(file, commit, 0, file.size)))
    return parse_json_object(data)


def with_remote_config(inventory: Inventory) -> Inventory:
    """Checks a config.json that is not on disk yet, by reading it into a temporary folder."""
    coming = [file.name for file in inventory.missing]
    if not inventory.needs.config or "config.json" not in coming:
        return inventory
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(read_config(inventory, "config.json")))
        copy = Copy("source", Path(folder), frozenset({"config.json"}), pristine=False)
        coming.remove("config.json")
        sizes = {
            name: size
            for name, size in (inventory.files.sizes or {}).items()
            if name != "config.json"
        }
        files = FileSet(
            [copy, *inventory.files.copies],
            sizes=sizes,
            promised=coming,
            hashes=inventory.files.hashes,
        )
        return _checked_against(inventory, files)
