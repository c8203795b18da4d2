"""Downloads a model into a plain folder, as a Kubernetes init container does."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from vllm_worker.errors import Blame
from vllm_worker.store.cache.destination import FolderDestination
from vllm_worker.store.download.selection import follow_index, is_bulk, only_gguf, select_files
from vllm_worker.store.download.source import Access, Source, matches
from vllm_worker.store.download.source_choice import open_source
from vllm_worker.store.download.transfer import Transfer, disk_error
from vllm_worker.store.listing import Listing, RemoteFile
from vllm_worker.store.needs import Needs, faults_error
from vllm_worker.store.reference import Remote, gguf_refusal
from vllm_worker.store.verify.check import check_files
from vllm_worker.store.verify.damage import find_damage
from vllm_worker.store.verify.fileset import Copy, FileSet, scan

logger = logging.getLogger(__name__)


def export_model(
    remote: Remote,
    folder: Path,
    access: Access,
    *,
    load_format: str = "auto",
    suffixes: tuple[str, ...] = (),
    force: bool = False,
) -> None:
    """Downloads and checks the model.

    `suffixes` selects the weight format and adds optional files. A file that the model needs is
    fetched even if it has none of them. `force` fetches again what an earlier run fetched.
    """
    source = open_source(remote, access)
    listing = source.list(remote.revision)
    if only_gguf(listing.files):
        raise gguf_refusal(remote)
    adapter = "adapter_config.json" in listing.files and "config.json" not in listing.files
    needs = Needs("adapter" if adapter else "model", load_format=load_format)
    formats = [suffix.rpartition(".")[2] for suffix in suffixes]
    formats += ["mistral"] if "safetensors" in formats else []
    chosen = select_files(listing, needs, prefer=formats, extra_suffixes=suffixes)
    kept = [file.name for file in chosen if not file.name.endswith(suffixes)]
    if suffixes and kept:
        logger.info("Fetching beyond the filter, as the model may need them: %s", ", ".join(kept))

    destination = FolderDestination(folder)
    transfer = Transfer(source, str(remote), listing.commit, access)
    try:
        destination.drop_outdated([] if force else list(listing.files.values()))
        if not force:
            _adopt_existing(source, chosen, destination)
        transfer.run([file for file in chosen if not is_bulk(file)], destination)
        chosen = follow_index(chosen, listing, _on_disk(folder, listing, chosen), needs)
        bulk = list(filter(is_bulk, chosen))
        _check(remote, _on_disk(folder, listing, chosen, promised=bulk), needs)
        transfer.run(bulk, destination)
    except OSError as error:
        size = sum(file.size for file in chosen if not destination.holds(file))
        raise disk_error(str(remote), size, {str(folder): error}) from error
    files = _on_disk(folder, listing, chosen)
    _check(remote, files, needs)
    for fault in check_files(files, replace(needs, trust_remote_code=True)).faults:
        logger.warning("%s: %s", remote, fault)


def _adopt_existing(
    source: Source, files: list[RemoteFile], destination: FolderDestination
) -> None:
    """Keeps each existing file that has the right checksum, whichever tool wrote it."""

    def adopt(file: RemoteFile) -> None:
        path = destination.root / file.name
        if find_damage(file.name, path, file.size):
            return
        if destination.holds(file) and destination.is_verified(file):
            return
        is_same = matches(source, file, path)
        checksum = source.checksum(file) if is_same else None
        if checksum:
            destination.record(file)
            destination.mark_verified(file, checksum)
        elif is_same is False:
            destination.forget(file)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(adopt, files))


def _on_disk(
    folder: Path,
    listing: Listing,
    chosen: list[RemoteFile],
    promised: list[RemoteFile] | None = None,
) -> FileSet:
    return FileSet(
        [Copy("folder", folder, scan(folder, (file.name for file in chosen)))],
        sizes={name: file.size for name, file in listing.files.items()},
        promised=[file.name for file in promised or ()],
    )


def _check(remote: Remote, files: FileSet, needs: Needs) -> None:
    # The server's settings are not known here, and it may take its tokenizer from another place.
    faults = check_files(files, replace(needs, tokenizer=False, processor=False)).blocking
    if faults:
        hint = "The source itself is at fault: check the address, or upload the file."
        raise faults_error(f"{remote} cannot be used", faults, hint, Blame.DEPLOYMENT)
