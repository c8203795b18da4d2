"""The adapters that jobs have asked for: fetched once, kept while they are used, then evicted."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from vllm_worker.codes import Code
from vllm_worker.engine.adapter_fit.refusal import Refusal
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.runpod_queue import step_aside
from vllm_worker.store.adapter_sources import AdapterSources, Found, unusable
from vllm_worker.system.disk import list_folder, remove
from vllm_worker.system.processes import has_ended, process_mark

logger = logging.getLogger(__name__)
T = TypeVar("T")

MOST_ADAPTERS = 64
MOST_BYTES = 10 * 10**9
# How often the Hub or a bucket is asked for a new version, as they limit or bill such requests.
# A folder is checked for every job.
REMOTE_CHECK_SECONDS = 10.0
# These three count from the start of the work that is waited for, whenever a job joins it.
_FOLDER_SECONDS = 2.0  # then a volume counts as silent, and our copy is served
_STEP_ASIDE_SECONDS = 0.5  # then a job lends its slot to others
_CROWDED_SECONDS = 20.0  # then a job that found the waiting room full is turned away
_POLL_SECONDS = 0.02


class Loader(Protocol):
    async def load(self, name: str, path: Path) -> None: ...
    async def unload(self, name: str) -> None: ...


@dataclass
class _Work(Generic[T]):
    """A look-up or download, shared by all the jobs that wait for it."""

    outcome: asyncio.Future[T]
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.outcome.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def ends_within(self, seconds: float) -> bool:
        left = self.began + seconds - time.monotonic()
        if left > 0:
            await asyncio.wait([self.outcome], timeout=left)
        return self.outcome.done()


@dataclass
class _Entry:
    found: Found
    path: Path
    checked_at: float
    fault: WorkerError | None = None
    users: int = 0
    folder_look: _Work[Found | None] | None = None

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.checked_at >= REMOTE_CHECK_SECONDS


class AdapterPool:
    def __init__(self, sources: AdapterSources, loader: Loader, local_dir: Path) -> None:
        self._sources, self._loader = sources, loader
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._updates: dict[str, _Work[_Entry | None]] = {}
        self._waiting: dict[str, int] = {}
        self._numbers = itertools.count()
        # Separate pools, so that no look-up waits for a download, and no folder for a slow bucket.
        self._lookups, self._downloads = ThreadPoolExecutor(256), ThreadPoolExecutor(8)
        self._folder_looks, self._copies = ThreadPoolExecutor(MOST_ADAPTERS), ThreadPoolExecutor(8)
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
            entry = await self._loaded(name) or await self._updated(name)
        finally:
            self._waiting[name] -= 1
            if not self._waiting[name]:
                del self._waiting[name]
        if entry is None:
            return None
        self._entries.move_to_end(name)
        if entry.fault:
            raise entry.fault.copy()
        entry.users += 1

        def release() -> None:
            entry.users -= 1

        return release

    async def _loaded(self, name: str) -> _Entry | None:
        """The copy that can be served now. The Hub or a bucket is checked in the background."""
        entry = self._entries.get(name)
        if entry is None or entry.fault:
            return None
        if entry.found.folder and await self._folder_has_changed(entry):
            return None
        if self._entries.get(name) is not entry:
            return None
        if entry.is_due and self._sources.has_remote and name not in self._updates:
            self._begin(name, self._update)
        return entry

    async def _folder_has_changed(self, entry: _Entry) -> bool:
        look = entry.folder_look
        if look is None or look.outcome.done():
            find = functools.partial(self._sources.find, entry.found.name, folders_only=True)
            look = entry.folder_look = _Work(_in(self._folder_looks, find))
        if not await look.ends_within(_FOLDER_SECONDS):
            return False
        found = look.outcome.result()
        return found is None or found.version != entry.found.version

    async def _updated(self, name: str) -> _Entry | None:
        while True:
            update = self._updates.get(name) or self._begin(name, self._update)
            if not await update.ends_within(_STEP_ASIDE_SECONDS):
                async with step_aside() as has_room:
                    if not (has_room or await update.ends_within(_CROWDED_SECONDS)):
                        raise _crowded(name)
                    await asyncio.wait([update.outcome])
            entry = update.outcome.result()
            if entry is None or entry is self._entries.get(name):
                return entry

    def _begin(
        self, name: str, work: Callable[[str], Awaitable[_Entry | None]]
    ) -> _Work[_Entry | None]:
        """Starts an update of this adapter. Each adapter has at most one at a time."""

        async def run() -> _Entry | None:
            try:
                return await work(name)
            finally:
                del self._updates[name]

        self._updates[name] = _Work(asyncio.create_task(run(), context=contextvars.Context()))
        return self._updates[name]

    async def _update(self, name: str) -> _Entry | None:
        entry = self._entries.get(name)
        if entry and entry.found.remote and not entry.is_due:
            return entry
        found = None
        try:
            found = await _in(self._lookups, self._sources.find, name)
            if entry and found and found.version == entry.found.version:
                return entry
            if found:
                return await self._add(found)
            if entry:
                await self._drop(name)
            return None
        except WorkerError as error:
            # Once a folder has a new version, no job may get the old one.
            if entry is None or entry is not self._entries.get(name) or (found and found.folder):
                raise
            logger.warning("An adapter's source was no help (%s); using our copy.", error.code)
            return entry
        finally:
            if entry:
                entry.checked_at = time.monotonic()

    async def _add(self, found: Found) -> _Entry:
        """An older version is served until this one is on local disk."""
        await self._make_room(found)
        entry = _Entry(found, self._folder / str(next(self._numbers)), time.monotonic())
        try:
            threads = self._downloads if found.remote else self._copies
            await _in(threads, self._sources.fetch, found, entry.path)
            await self._drop(found.name)
            try:
                await self._loader.load(found.name, entry.path)
            except ValueError as error:
                text = str(error).replace(str(entry.path), found.name)
                raise _not_loaded(found.name, text) from None
        except WorkerError as error:
            await _in(self._copies, remove, entry.path)
            if error.blame is not Blame.REQUEST:
                raise
            await self._drop(found.name)
            entry.fault = error  # kept, so that this version is not fetched again
        else:
            logger.info("adapter %s is loaded", found.name)
        self._entries[found.name] = entry
        return entry

    async def _make_room(self, found: Found) -> None:
        while True:
            sizes = [entry.found.size for entry in self._entries.values() if not entry.fault]
            others = self._entries.keys() - {found.name}
            if len(others) < MOST_ADAPTERS and found.size + sum(sizes) <= MOST_BYTES:
                return
            busy = {*self._updates, *self._waiting}
            idle = [name for name, e in self._entries.items() if not e.users and name not in busy]
            if not idle:
                return  # the running jobs bound what is in use
            await self._begin(idle[0], self._drop).outcome

    async def _drop(self, name: str) -> _Entry:
        """vLLM tells adapters apart by name, so two versions of one cannot run side by side."""
        entry = self._entries.pop(name, None)
        if entry is None:
            return _EVICTED
        while entry.users:
            await asyncio.sleep(_POLL_SECONDS)
        if not entry.fault:
            with contextlib.suppress(ValueError):
                await self._loader.unload(name)
            await _in(self._copies, remove, entry.path)
        return _EVICTED


_EVICTED = _Entry(Found("", None, 0), Path(), 0)


def _crowded(name: str) -> WorkerError:
    message = f"The adapter {name} is not ready yet, and too many jobs already wait for adapters."
    return WorkerError(Code.ADAPTER_NOT_READY, message, "Send the job again later.", Blame.HOST)


def _not_loaded(name: str, text: str) -> WorkerError:
    refusal = Refusal.within(text)
    if refusal:
        return unusable(name, refusal.problem[:1000], refusal.fix)
    message = f"The engine failed while it loaded the adapter {name}: {text[:1000]}"
    return WorkerError(Code.ENGINE_ERROR, message, "Send the job again.", Blame.HOST)


def _in(
    pool: ThreadPoolExecutor, work: Callable[..., T], *arguments: object
) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(pool, work, *arguments)
