"""Reads the sizes and headers of a model's weight files, from disk or from the source."""

import contextlib
import json
import threading
import time
from collections import deque

from vllm_worker.errors import WorkerError
from vllm_worker.store.download.headers import local_header, remote_header
from vllm_worker.store.download.source import NeedsOneStream
from vllm_worker.store.inventory import Inventory

_READERS = 8


def weight_sizes(inventory: Inventory) -> dict[str, int]:
    coming = {file.name: file.size for file in inventory.missing}
    on_disk = inventory.files.paths(inventory.findings.weights)
    return {
        name: on_disk[name].stat().st_size if name in on_disk else coming.get(name, 0)
        for name in inventory.findings.weights
    }


def weight_headers(inventory: Inventory, seconds: float) -> dict[str, dict[str, object]]:
    """Returns the safetensors headers that can be read within `seconds`.

    The first and the last files are read first, because they differ most from the others.
    """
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
    path = inventory.files.path(name)
    if path:
        return local_header(path)
    if not (inventory.source and inventory.listing and name in inventory.listing.files):
        raise FileNotFoundError(name)
    return remote_header(inventory.source, inventory.listing.files[name], inventory.listing.commit)
