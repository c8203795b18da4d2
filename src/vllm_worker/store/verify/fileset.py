"""The files of one revision of a model, which may be spread over several folders."""

import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_worker.store.cache.places import Cache
from vllm_worker.store.reference import Folder
from vllm_worker.store.verify.damage import find_damage
from vllm_worker.store.verify.hashes import CHANGED, Hashes, in_folder
from vllm_worker.store.verify.markers import KnownFile
from vllm_worker.system.text import parse_loose_json

MISSING = "is missing"
_DEEPEST = 4
# Bounds the walk when a path names something far larger than a model, such as a whole volume.
_MOST_FOLDERS = 200
_READERS = 8


@dataclass(frozen=True)
class Copy:
    """One folder that holds some or all of the model's files."""

    label: str
    folder: Path
    names: frozenset[str]
    cache: Cache | None = None  # set if damage here may be repaired in place
    pristine: bool = True  # false for a user's folder, whose files may have been edited

    @property
    def is_download(self) -> bool:
        """Whether the files came from a source, so that a changed file can be fetched again."""
        return self.pristine or Folder(self.folder).snapshot_of is not None


def scan(folder: Path, expected: Iterable[str] = ()) -> frozenset[str]:
    """Returns the relative names of the files in a folder, with dead links but no hidden files.

    The `expected` names are also looked up one by one, because some volumes cache a directory
    listing for a minute.
    """
    names, pending = set(), [""]
    for prefix in pending:
        try:
            entries = sorted(os.scandir(folder / prefix), key=lambda entry: entry.name)
        except OSError:
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__pycache__":
                continue
            if not os.path.isdir(entry):
                names.add(prefix + entry.name)
            elif prefix.count("/") < _DEEPEST and len(pending) < _MOST_FOLDERS:
                pending.append(f"{prefix}{entry.name}/")
    names.update(name for name in set(expected) - names if os.path.lexists(folder / name))
    return frozenset(names)


class FileSet:
    """Takes each file from the first copy in which it is undamaged."""

    def __init__(
        self,
        copies: Sequence[Copy],
        *,
        sizes: dict[str, int] | None = None,
        absent: Iterable[str] = (),
        promised: Iterable[str] = (),
        hashes: Hashes | None = None,
    ) -> None:
        self.hashes = hashes or Hashes()
        self.copies = copies
        self.sizes = sizes  # of every file at the source; None if that is not known
        self.promised = frozenset(promised)  # about to be downloaded, so assumed to be fine
        self.names = self.promised.union(*(copy.names for copy in copies))
        self._absent = frozenset(absent)
        self._located: dict[str, tuple[Copy | None, str | None]] = {}

    @property
    def expects_more(self) -> bool:
        """Whether these are cached files, and the source may have more that are not known here."""
        return self.sizes is None and all(copy.pristine for copy in self.copies)

    def source_has(self, name: str) -> bool | None:
        """Whether the source has the file. None if that is not known."""
        if self.sizes is not None:
            return name in self.sizes
        return False if name in self._absent else None

    def holder(self, name: str) -> Copy | None:
        """Returns the first copy in which the file is undamaged."""
        return self._locate(name)[0]

    def path(self, name: str) -> Path | None:
        holder = self.holder(name)
        return holder.folder / name if holder else None

    def holders(self, names: Iterable[str]) -> dict[str, Copy]:
        """Like `holder`, for many files. Those that are absent or damaged are left out."""
        found = {name: self.holder(name) for name in names}
        return {name: holder for name, holder in found.items() if holder}

    def paths(self, names: Iterable[str]) -> dict[str, Path]:
        return {name: holder.folder / name for name, holder in self.holders(names).items()}

    def problem(self, name: str) -> str | None:
        return None if name in self.promised else self._locate(name)[1]

    def known(self, copy: Copy, name: str) -> KnownFile | None:
        """Returns the file with the checksum that it should have, if a record on disk gives one."""
        if copy.pristine:
            return self.hashes.in_cache(copy.folder, name)
        return in_folder(copy.folder, name)

    def examine(self, names: Sequence[str]) -> None:
        """Check many files at once, because on a network volume each read is a round trip."""
        unseen = [name for name in names if name not in self._located]
        if len(unseen) > _READERS:
            with ThreadPoolExecutor(_READERS) as pool:
                list(pool.map(self._locate, unseen))

    def json(self, name: str) -> object:
        path = self.path(name)
        try:
            return parse_loose_json(path.read_bytes()) if path else None
        except (OSError, ValueError, RecursionError):
            return None

    def mapping(self, name: str) -> dict[str, Any]:
        """Returns a JSON file's object, or {} if the file is absent or holds something else."""
        content = self.json(name)
        return content if isinstance(content, dict) else {}

    def shapes(self, name: str) -> dict[str, list[int]]:
        """Returns the shapes of the tensors in a safetensors file on disk, and {} for any other
        file.
        """
        path = self.path(name) if name.endswith(".safetensors") else None
        if not path:
            return {}
        try:
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            return {key: list(map(int, tensor["shape"])) for key, tensor in header.items()}
        except (OSError, ValueError, LookupError, TypeError):
            return {}

    def _locate(self, name: str) -> tuple[Copy | None, str | None]:
        if name not in self._located:
            self._located[name] = self._search(name)
        return self._located[name]

    def _search(self, name: str) -> tuple[Copy | None, str | None]:
        problems = []
        for copy in self.copies:
            if name in copy.names:
                problem = self._damage(copy, name)
                if not problem:
                    return copy, None
                problems.append(problem)
        return None, problems[0] if problems else MISSING

    def _damage(self, copy: Copy, name: str) -> str | None:
        size = self.sizes.get(name) if self.sizes and copy.pristine else None
        problem = find_damage(name, copy.folder / name, size)
        if problem:
            return problem
        if copy.is_download and self.hashes.is_changed(name, self.known(copy, name)):
            return CHANGED
        return None
