"""The adapters that jobs have asked for: fetched once, kept while they are used, then evicted."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from vllm_worker.codes import Code
from vllm_worker.disk import list_folder, remove
from vllm_worker.engine.adapter_fit.refusal import Refusal
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.processes import has_ended, process_mark
from vllm_worker.store.adapter_sources import AdapterSources, Found, unusable

logger = logging.getLogger(__name__)
T = TypeVar("T")

MOST_ADAPTERS = 64
MOST_BYTES = 10 * 10**9
# A folder is looked at for every job. The Hub and buckets limit or bill such questions.
REMOTE_CHECK_SECONDS = 10.0
_POLL_SECONDS = 0.02


class Loader(Protocol):
    async def load(self, name: str, path: Path) -> None: ...
    async def unload(self, name: str) -> None: ...


@dataclass
class _Entry:
    found: Found
    path: Path
    checked_at: float
    fault: WorkerError | None = None
    users: int = 0


class AdapterPool:
    def __init__(self, sources: AdapterSources, loader: Loader, local_dir: Path) -> None:
        self._sources, self._loader = sources, loader
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._updates: dict[str, asyncio.Task[_Entry | None]] = {}
        self._waiting: dict[str, int] = {}
        self._numbers = itertools.count()
        # Apart, so that no look-up waits behind another adapter's download.
        self._lookups, self._fetches = ThreadPoolExecutor(64), ThreadPoolExecutor(8)
        root = local_dir / "adapters" / "v1"
        for earlier in list_folder(root):
            if has_ended(process_mark(int(earlier.name)) if earlier.name.isdecimal() else ""):
                remove(earlier)
        self._folder = root / str(os.getpid())
        remove(self._folder)

    async def acquire(self, name: str) -> Callable[[], None] | None:
        """Returns what releases the adapter, or None if there is none of that name."""
        self._waiting[name] = self._waiting.get(name, 0) + 1
        try:
            entry: _Entry | None = _EVICTED
            while entry is _EVICTED:
                entry = await asyncio.shield(
                    self._updates.get(name) or self._begin(name, self._update)
                )
        finally:
            self._waiting[name] -= 1
            if not self._waiting[name]:
                del self._waiting[name]
        if entry is None:
            return None
        if fault := entry.fault:
            raise WorkerError(fault.code, fault.message, fault.hint, fault.blame)
        entry.users += 1

        def release() -> None:
            entry.users -= 1

        return release

    def _begin(self, name: str, work: Callable[[str], Any]) -> "asyncio.Task[_Entry | None]":
        """One task at a time for each name, shared by all who wait for it."""

        async def run() -> Any:
            try:
                return await work(name)
            finally:
                del self._updates[name]

        task = self._updates[name] = asyncio.create_task(run(), context=contextvars.Context())
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def _update(self, name: str) -> _Entry | None:
        entry = self._entries.get(name)
        if entry:
            self._entries.move_to_end(name)
            if entry.found.remote and time.monotonic() - entry.checked_at < REMOTE_CHECK_SECONDS:
                return entry
        try:
            found = await _in(self._lookups, self._sources.find, name)
        except WorkerError as error:
            if entry is None:
                raise
            logger.warning("An adapter's source was no help (%s); using our copy.", error.code)
            found = entry.found
        if entry and found and found.version == entry.found.version:
            entry.checked_at = time.monotonic()
            return entry
        if entry:
            await self._drop(name)
        return await self._add(found) if found else None

    async def _add(self, found: Found) -> _Entry:
        await self._make_room(found.size)
        entry = _Entry(found, self._folder / str(next(self._numbers)), time.monotonic())
        try:
            await _in(self._fetches, self._sources.fetch, found, entry.path)
            try:
                await self._loader.load(found.name, entry.path)
            except ValueError as error:
                text = str(error).replace(str(entry.path), found.name)
                raise _not_loaded(found.name, text) from None
        except WorkerError as error:
            await _in(self._fetches, remove, entry.path)
            if error.blame is not Blame.REQUEST:
                raise
            entry.fault = error  # kept, so that this version is not fetched again
        else:
            logger.info("adapter %s is loaded", found.name)
        self._entries[found.name] = entry
        return entry

    async def _make_room(self, size: int) -> None:
        while True:
            held = size + sum(
                entry.found.size for entry in self._entries.values() if not entry.fault
            )
            if len(self._entries) < MOST_ADAPTERS and held <= MOST_BYTES:
                return
            busy = {*self._updates, *self._waiting}
            idle = [name for name, e in self._entries.items() if not e.users and name not in busy]
            if not idle:
                return  # the running jobs bound what is in use
            await self._begin(idle[0], self._drop)

    async def _drop(self, name: str) -> _Entry:
        """vLLM tells adapters apart by name, so two versions of one cannot run side by side."""
        entry = self._entries.pop(name)
        while entry.users:
            await asyncio.sleep(_POLL_SECONDS)
        if not entry.fault:
            with contextlib.suppress(ValueError):
                await self._loader.unload(name)
            await _in(self._lookups, remove, entry.path)
        return _EVICTED


_EVICTED = _Entry(Found("", None, 0), Path(), 0)


def _not_loaded(name: str, text: str) -> WorkerError:
    if refusal := Refusal.within(text):
        return unusable(name, refusal.problem[:1000], refusal.fix)
    message = f"The engine failed while it loaded the adapter {name}: {text[:1000]}"
    return WorkerError(Code.ENGINE_ERROR, message, "Send the job again.", Blame.HOST)


def _in(pool: ThreadPoolExecutor, work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(pool, work, *arguments)
