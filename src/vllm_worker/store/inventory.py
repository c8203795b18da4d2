"""Which revision of a model is used, what is on disk and what must be fetched."""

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
    folder: Copy | None  # the user's own, if the reference is one
    remote: Remote | None  # None for a folder that nothing can or need complete
    wants_weights: bool  # false for a folder whose own weights are whole
    files: FileSet
    findings: Findings
    commit: str | None = None
    ambiguous: tuple[str, ...] = ()  # cached commits of which any could be the revision

    # Known once the source has been asked
    source: Source | None = None
    listing: Listing | None = None
    followed: bool = False  # whether it told us what the revision means today
    missing: list[RemoteFile] = field(default_factory=list)
    obstacle: WorkerError | None = None  # why it could not help


@dataclass(frozen=True)
class Prepared:
    """Everything but the bulk is on disk and sound."""

    inventory: Inventory
    code: dict[str, Inventory]  # other repos whose Python files the model names
