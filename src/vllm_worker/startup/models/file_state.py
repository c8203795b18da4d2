"""Stamps of the files that an engine starts on, to notice when the owner has repaired one."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from vllm_worker.store.verify.fileset import scan
from vllm_worker.store.verify.markers import Stamp, stamp_of

Inputs = Mapping[Path, Stamp]


def inputs_of(flags: Mapping[str, object], folders: Iterable[Path]) -> Inputs:
    """Every file in the models' folders, and every one that a flag names, such as a template."""
    paths = [folder / name for folder in folders for name in scan(folder)]
    paths += [Path(text) for text in _texts(flags) if os.path.isfile(text)]
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError):
            stamps[path] = stamp_of(path)
    return stamps


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
