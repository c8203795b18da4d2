"""The result of surveying a model: its revision, its files on disk, and the files to fetch."""

from dataclasses import dataclass, field

from vllm_worker.errors import WorkerError
from vllm_worker.store.download.source import Source
from vllm_worker.store.listing import Listing, RemoteFile
from vllm_worker.store.needs import Findings, Needs
from vllm_worker.store.reference import Reference, Remote
from vllm_worker.store.verify.fileset import Copy, FileSet


@dataclass(frozen=True, kw_only=True)
class Inventory:
    reference: Reference
    needs: Needs
    folder: Copy | None  # set if the reference is a folder
    remote: Remote | None  # None for a folder that is complete or has no origin
    wants_weights: bool  # false for a folder whose own weights are complete
    files: FileSet
    findings: Findings
    commit: str | None = None
    ambiguous: tuple[str, ...] = ()  # cached commits, if several could be the revision

    # The other fields are set only if the source was asked.
    source: Source | None = None
    listing: Listing | None = None
    followed: bool = False  # whether the listing is of the revision's latest commit
    missing: list[RemoteFile] = field(default_factory=list)
    obstacle: WorkerError | None = None  # why the source could not be used


@dataclass(frozen=True)
class Prepared:
    """A model whose small files are on disk and checked. The weights may still be missing."""

    inventory: Inventory
    code: dict[str, Inventory]  # other repos whose Python files the model names
