"""Finds an adapter by name in LORA_SOURCES, and copies it to local disk.

The engine gets a copy because it reads the files again each time it reloads an evicted adapter. If
a file had changed or disappeared by then, the engine would crash.
"""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.cache.destination import FolderDestination
from vllm_worker.store.download.source import Access, Source
from vllm_worker.store.download.source_choice import open_source
from vllm_worker.store.download.transfer import Transfer, disk_error
from vllm_worker.store.listing import Listing
from vllm_worker.store.needs import Needs, describe_faults
from vllm_worker.store.reference import Folder, parse_reference
from vllm_worker.store.verify import adapter
from vllm_worker.store.verify.check import check_files
from vllm_worker.store.verify.fileset import Copy, FileSet, scan
from vllm_worker.store.verify.hashes import CHANGED, in_folder

MAX_ADAPTER_BYTES = 8 * 10**9
_NAME = re.compile(r"\w[\w.+=@-]*(/\w[\w.+=@-]*)*", re.ASCII)
_LONGEST_NAME = 200
# The files that make up an adapter's chat template. They are read as data, never run as Python.
_TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
_LARGEST_TEMPLATE_BYTES = 4 * 10**6
_FILES = (adapter.CONFIG, adapter.WEIGHTS, *_TEMPLATE_FILES)
_ABSENT = (
    Code.MODEL_NOT_FOUND,
    Code.MODEL_PRIVATE,
    Code.MODEL_NAME_INVALID,
    Code.REVISION_NOT_FOUND,
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Base:
    """The model that adapters are served on."""

    # Empty if the model is not a Hub repo, because its name then proves nothing.
    hub_ids: Sequence[str]
    max_rank: int


@dataclass(frozen=True)
class Found:
    """An adapter that exists, either in a `folder` or at a `remote` source."""

    name: str
    version: object  # changes when the adapter is replaced
    size: int
    folder: Path | None = None
    remote: tuple[Source, Listing] | None = None


def unusable(name: str, problem: str, hint: str) -> WorkerError:
    message = f"The adapter {name} cannot be used: {problem}"
    return WorkerError(Code.ADAPTER_UNUSABLE, message, hint, Blame.REQUEST)


class AdapterSources:
    def __init__(self, sources: Sequence[str], access: Access, base: Base) -> None:
        self._sources, self._access, self._base = sources, access, base

    @property
    def has_remote(self) -> bool:
        return not all(source.startswith("/") for source in self._sources)

    def find(self, name: str, folders_only: bool = False) -> Found | None:
        """Returns the adapter from the first source that has it.

        With `folders_only`, the Hub and buckets are not asked.
        """
        if len(name) > _LONGEST_NAME or not _NAME.fullmatch(name):
            return None
        for source in self._sources:
            if source.startswith("/"):
                found = _in_folder(Path(source), name)
            elif folders_only:
                continue
            elif "://" in source:
                found = self._at(f"{source}/{name}", name)
            else:
                is_allowed = fnmatchcase(name.lower(), source.lower())
                found = self._at(f"hf://{name}", name) if is_allowed else None
            if found:
                return found
        return None

    def _at(self, address: str, name: str) -> Found | None:
        try:
            remote = parse_reference(address)
            assert not isinstance(remote, Folder)
            source = open_source(remote, self._access)
            listing = source.list(remote.revision)
        except WorkerError as error:
            if error.code in _ABSENT:
                return None
            raise
        if adapter.CONFIG not in listing.files:
            return None
        files = [listing.files[each] for each in _FILES if each in listing.files]
        size = sum(file.size for file in files)
        return Found(name, tuple(files), size, remote=(source, listing))

    def fetch(self, found: Found, target: Path) -> None:
        """Copies the adapter to `target` and checks it.

        Raises WorkerError if it cannot be served.
        """
        if found.size > MAX_ADAPTER_BYTES:
            problem = f"it has {found.size:,} bytes, and the limit is {MAX_ADAPTER_BYTES:,}."
            raise unusable(found.name, problem, "Serve it as the model, or in LORA_MODULES.")
        try:
            _check_template_sizes(found)
            target.mkdir(parents=True)
            if found.remote:
                source, listing = found.remote
                files = [listing.files[each] for each in _FILES if each in listing.files]
                transfer = Transfer(source, found.name, listing.commit, self._access)
                transfer.run(files, FolderDestination(target))
            if found.folder:
                _copy_files(found.name, found.folder, target)
            self._check(found.name, target)
        except OSError as error:
            raise disk_error(found.name, found.size, {"local disk": error}) from error

    def _check(self, name: str, folder: Path) -> None:
        if not (folder / adapter.WEIGHTS).exists():
            problem = f"it has no {adapter.WEIGHTS}. Pickled weights are never read."
            raise unusable(name, problem, "Save it with safe_serialization=True.")
        files = FileSet([Copy("adapter", folder, scan(folder))])
        findings = check_files(files, Needs("adapter"))
        faults = findings.blocking
        if faults:
            raise unusable(
                name, f"\n{describe_faults(faults)}", faults[0].hint or "Upload it again."
            )
        named, served = str(findings.config.get("base_model_name_or_path")), self._base.hub_ids
        is_other = not any(adapter.is_same_base(named, each) for each in served)
        if served and _HUB_ID.fullmatch(named) and is_other:
            problem = f"it was trained on {named}, and this endpoint serves {served[0]}."
            hint = f"If they are one model, the owner can add {named} to SERVED_MODEL_NAME."
            raise unusable(name, problem, hint)
        rank = adapter.rank_of(findings.config)
        if rank > self._base.max_rank:
            problem = f"its rank is {rank}, and this endpoint's limit is {self._base.max_rank}."
            raise unusable(name, problem, "The owner can raise MAX_LORA_RANK.")
        for each, content in findings.rewritten.items():
            (folder / each).write_bytes(content)


def _copy_files(adapter_name: str, folder: Path, target: Path) -> None:
    for name in _FILES:
        if not (folder / name).is_file():
            continue
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / name, target / name)
        known = in_folder(folder, name)
        if known and not known.checksum.fits(target / name):
            raise unusable(adapter_name, f"its {name} {CHANGED}.", "Download it again.")


def _check_template_sizes(found: Found) -> None:
    for name in _TEMPLATE_FILES:
        size = 0
        if found.remote and name in found.remote[1].files:
            size = found.remote[1].files[name].size
        elif found.folder and (found.folder / name).is_file():
            size = (found.folder / name).stat().st_size
        if size > _LARGEST_TEMPLATE_BYTES:
            problem = f"{name} has {size:,} bytes, and the limit is {_LARGEST_TEMPLATE_BYTES:,}."
            raise unusable(found.name, problem, "Shorten that file, or remove it.")


def _is_own(path: Path, folder: Path) -> bool:
    """Whether `path`, whose links are resolved, belongs to the adapter in `folder`.

    A job can read a chat template back. A link must therefore not turn another customer's file into
    a template.
    """
    folder = Path(os.path.realpath(folder))
    is_in_hub_cache = folder.parent.name == "snapshots"
    is_its_blob = is_in_hub_cache and path.parent == folder.parents[1] / "blobs"
    return path.is_relative_to(folder) or is_its_blob


def _in_folder(root: Path, name: str) -> Found | None:
    root, stats = Path(os.path.realpath(root)), []
    for each in _FILES:
        is_template = each in _TEMPLATE_FILES
        if is_template and not os.path.lexists(root / name / each):
            continue
        path = Path(os.path.realpath(root / name / each))
        if not path.is_relative_to(root) or (is_template and not _is_own(path, root / name)):
            return None
        try:
            stats.append(path.stat())
        except OSError:
            if each == adapter.CONFIG:
                return None
    version = tuple(
        (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats
    )
    return Found(name, version, sum(stat.st_size for stat in stats), folder=root / name)
