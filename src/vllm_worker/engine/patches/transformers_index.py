"""Saves transformers from reading the source of all its models, twice, on every import.

It does that to learn which names each one exports. The answer is stored at set-up instead.
"""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import marshal
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm_worker.engine.device import installed_version

FORMAT = 1
_TESTED_MAJOR = "5"
_SCANNER = "transformers.utils.import_utils"
_SCAN = "create_import_structure_from_path"


def _models_folder() -> str:
    spec = importlib.util.find_spec("transformers")
    return os.path.join(os.path.dirname(spec.origin), "models") if spec and spec.origin else ""


def index_file(folder: Path) -> Path:
    return folder / f"transformers-index-{FORMAT}-{installed_version('transformers')}.marshal"


def save_index(folder: Path) -> None:
    if not installed_version("transformers").startswith(f"{_TESTED_MAJOR}."):
        return
    structure = getattr(importlib.import_module(_SCANNER), _SCAN)(_models_folder())
    folder.mkdir(parents=True, exist_ok=True)
    draft = index_file(folder).with_suffix(f".{os.getpid()}")
    draft.write_bytes(marshal.dumps((sorted(os.listdir(_models_folder())), structure)))
    draft.replace(index_file(folder))


@contextlib.contextmanager
def using_index(folder: Path) -> Iterator[None]:
    """Around the first import of transformers. With no sound index, it scans as usual."""
    finder = _Finder(index_file(folder))
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder(importlib.abc.MetaPathFinder):
    """transformers scans while it is being imported, so only an import hook gets in before."""

    def __init__(self, index: Path) -> None:
        self._index = index

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _SCANNER:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]

    def _patch(self, module: ModuleType) -> None:
        scan, models = getattr(module, _SCAN, None), _models_folder()
        if scan is None:
            return

        def look_up(path: Any) -> Any:
            if os.fspath(path).removesuffix("/__init__.py") == models:
                with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
                    listing, structure = marshal.loads(self._index.read_bytes())
                    if {*listing, "__pycache__"} == {*os.listdir(models), "__pycache__"}:
                        return structure
            return scan(path)

        setattr(module, _SCAN, look_up)
