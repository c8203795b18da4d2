"""Saves transformers from reading the source of all its models, and every package's list of files.

It does both on each import. We store the answers once, when the image is built.
"""

import contextlib
import functools
import importlib.metadata
import importlib.util
import marshal
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from vllm_worker.engine.device import installed_version
from vllm_worker.engine.patches.import_hooks import around_import
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.system.disk import write_atomically

FORMAT = 2
_TESTED_MAJOR = "5"
_SCANNER = "transformers.utils.import_utils"
_SCAN = "create_import_structure_from_path"


def _models_folder() -> str:
    spec = importlib.util.find_spec("transformers")
    return os.path.join(os.path.dirname(spec.origin), "models") if spec and spec.origin else ""


def _models() -> set[str]:
    return set(os.listdir(_models_folder())) - {"__pycache__"}


def _distributions() -> set[str]:
    folders = filter(os.path.isdir, sys.path)
    return {
        name for folder in folders for name in os.listdir(folder) if name.endswith(".dist-info")
    }


def index_file(folder: Path) -> Path:
    return folder / f"transformers-index-{FORMAT}-{installed_version('transformers')}.marshal"


def is_current(folder: Path) -> bool:
    return _stored(folder, "packages", _distributions) is not None


def save_index(folder: Path) -> None:
    if not installed_version("transformers").startswith(f"{_TESTED_MAJOR}."):
        return
    answers = {
        "models": (_models(), getattr(importlib.import_module(_SCANNER), _SCAN)(_models_folder())),
        "packages": (_distributions(), dict(importlib.metadata.packages_distributions())),
    }
    write_atomically(index_file(folder), marshal.dumps(answers))


def _stored(folder: Path, name: str, basis: Callable[[], set[str]]) -> object:
    """The stored answer, or None if what it was made from has changed since."""
    with contextlib.suppress(OSError, EOFError, ValueError, TypeError, KeyError):
        made_from, answer = marshal.loads(index_file(folder).read_bytes())[name]
        return answer if made_from == basis() else None
    return None


def use_index(folder: Path) -> None:
    """Call this before transformers is imported. Without a valid index, that scans as usual."""
    around_import(_SCANNER, functools.partial(_answering_from, folder))


@contextlib.contextmanager
def _answering_from(folder: Path, _: ModuleType) -> Iterator[None]:
    def stored_packages(read: Callable[[], object]) -> Callable[[], object]:
        return lambda: _stored(folder, "packages", _distributions) or read()

    def stored_models(scan: Callable[[str], object]) -> Callable[[str], object]:
        models = _models_folder()

        def look_up(path: str) -> object:
            is_all = os.fspath(path).removesuffix("/__init__.py") == models
            return (is_all and _stored(folder, "models", _models)) or scan(path)

        return look_up

    with replace("package_index", {"packages_distributions": stored_packages}):
        yield
    replace("model_index", {_SCAN: stored_models})
