"""How large a model's weights are, whether they are on disk or still to be fetched."""

import contextlib
import json
import threading
import time
from collections import deque
from typing import Any

from vllm_worker.errors import WorkerError
from vllm_worker.store.download.headers import local_header, remote_header
from vllm_worker.store.download.source import NeedsOneStream
from vllm_worker.store.inventory import Inventory

_READERS = 8


def weight_sizes(inventory: Inventory) -> dict[str, int]:
    coming = {file.name: file.size for file in inventory.missing}
    return {
        name: path.stat().st_size if (path := inventory.files.path(name)) else coming.get(name, 0)
        for name in inventory.findings.weights
    }


def weight_headers(inventory: Inventory, seconds: float) -> dict[str, dict[str, Any]]:
    """Those that can be read in the time. The first and last files, which differ most, go first."""
    names = sorted(name for name in inventory.findings.weights if name.endswith(".safetensors"))
    by_edge = sorted(range(len(names)), key=lambda at: min(at, len(names) - 1 - at))
    waiting, headers = deque(names[at] for at in by_edge), {}

    def read() -> None:
        with contextlib.suppress(IndexError, NeedsOneStream, WorkerError):
            while name := waiting.popleft():
                with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
                    headers[name] = dict(json.loads(header_of(inventory, name)[8:]))

    readers = [threading.Thread(target=read, daemon=True) for _ in names[:_READERS]]
    deadline = time.monotonic() + seconds
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join(max(0, deadline - time.monotonic()))
    waiting.clear()
    return dict(headers)


def header_of(inventory: Inventory, name: str) -> bytes:
    if path := inventory.files.path(name):
        return local_header(path)
    if not (inventory.source and inventory.listing and name in inventory.listing.files):
        raise FileNotFoundError(name)
    return remote_header(inventory.source, inventory.listing.files[name], inventory.listing.commit)
