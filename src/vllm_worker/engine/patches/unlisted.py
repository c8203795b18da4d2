"""Replaces a name in another package for a while."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import vllm

from vllm_worker.engine.versions import is_tested

# Patches that only save time are left off on a release that they were not checked against.
SHORTCUTS_APPLY = is_tested(vllm.__version__)


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = inspect.getattr_static(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
