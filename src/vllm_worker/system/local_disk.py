"""Where the worker keeps its own files on this machine."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path


def default_local_cache_dir(variables: Mapping[str, str]) -> Path:
    root = variables.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(root):
        root = os.path.join(variables.get("HOME") or os.path.expanduser("~"), ".cache")
    # A container run under an arbitrary user id has no home, or has `/`.
    if root.startswith(("~", "/.cache")):
        return temporary_cache_dir()
    return Path(root, "vllm-worker")


def temporary_cache_dir() -> Path:
    """For a read-only root file system. Raises FileNotFoundError if nothing can be written."""
    return Path(tempfile.gettempdir(), "vllm-worker")
