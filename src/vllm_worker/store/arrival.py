"""Lets the engine start while the model's weights are still being downloaded.

Until a shard is verified, the view holds a placeholder for it: a file with only the shard's
safetensors header. vLLM reads these headers while it configures itself. A placeholder has no weight
data, so code that reads it without waiting fails and cannot load wrong weights.
"""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.download.headers import local_header
from vllm_worker.store.download.source import NeedsOneStream
from vllm_worker.store.engine_folder import Resolved
from vllm_worker.store.inventory import Prepared
from vllm_worker.store.listing import RemoteFile
from vllm_worker.store.measure import header_of
from vllm_worker.store.reference import Folder
from vllm_worker.store.rewrites import Sighting, sight
from vllm_worker.store.store import Store
from vllm_worker.system.disk import link_atomically

logger = logging.getLogger(__name__)

_LOAD_FORMATS = ("auto", "hf", "safetensors", "mistral")
_READERS = 8


class EarlyView:
    def __init__(self, store: Store, on_ready: Callable[[Resolved], None]) -> None:
        self._store, self._on_ready = store, on_ready
        self._headers: dict[str, bytes] = {}
        self._view = Path()
        self.sightings: list[Sighting] = []  # each file's state before the engine could open it

    def begin(self, prepared: Prepared) -> None:
        """Builds the view with placeholders and calls `on_ready`.

        It does nothing for a model that cannot start early. The engine then waits for the download.
        """
        inventory = prepared.inventory
        names = [file.name for file in inventory.missing]
        if (
            isinstance(inventory.reference, Folder)  # the view's name depends on the weights
            or inventory.needs.load_format not in _LOAD_FORMATS
            or inventory.findings.blocking
            or not all(name.endswith(".safetensors") for name in names)
        ):
            return
        try:
            with ThreadPoolExecutor(_READERS) as pool:
                contents = pool.map(lambda name: header_of(inventory, name), names)
                headers = dict(zip(names, contents, strict=True))
        except (WorkerError, NeedsOneStream, ValueError) as error:
            logger.debug("No headers (%s), so the engine waits.", type(error).__name__)
            return
        resolved = self._store.present(prepared, headers)
        self._headers, self._view = headers, resolved.path
        self.sightings += resolved.sightings
        self._on_ready(resolved)

    def land(self, file: RemoteFile, path: Path) -> None:
        """Replaces a shard's placeholder with a link to the verified file."""
        if file.name not in self._headers:
            return
        self.sightings.append(sight(path, file.checksum))
        try:
            is_same = local_header(path) == self._headers[file.name]
        except ValueError:
            is_same = False
        if not is_same:
            message = f"The header of {file.name} came wrong, and the engine was built on it."
            hint = "Check any proxy or mirror on the way."
            raise WorkerError(Code.DOWNLOAD_CORRUPT, message, hint, Blame.HOST)
        link_atomically(self._view / file.name, str(path))
