"""Makes a job's calls take turns with their media, so a batch uses no more memory than one call.

A call waits for three budgets (see `Room`): its job's budget for files, its job's budget for
pixels, and the budget for decoding that all jobs share. It enters each of them once, and always in
that order, so calls cannot deadlock.
"""

import asyncio
import contextlib
import sys
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from vllm_worker.codes import Code
from vllm_worker.engine.call import Call
from vllm_worker.errors import WorkerError
from vllm_worker.limits import JobLimits, Room

_FETCHED_AT_ONCE = 8
# The size of a call's tensors is known only once they exist, and a tiny image may make large ones.
_PREPARED_AT_ONCE = 3
_FEW_PIXELS = 4_000_000  # a call with no more never waits for other jobs
_BYTES_A_PIXEL = 4


@dataclass
class _Rooms:
    files: Room
    pixels: Room
    all_jobs: Room
    fetches: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_FETCHED_AT_ONCE))


class MediaUse:
    """What one call's media use. A thread may raise these counts."""

    def __init__(self, call: Call, rooms: _Rooms) -> None:
        self.pixels = self.file_bytes = self.unmeasured = 0
        self.measured = asyncio.Event()
        self._call, self._rooms = weakref.ref(call), rooms
        self._entered: set[Room] = set()
        self._entering = asyncio.Lock()
        self._decoders = asyncio.Semaphore(2)
        self._tensors: dict[int, int] = {}

    @contextlib.asynccontextmanager
    async def fetching(self) -> AsyncIterator[None]:
        await self._enter(self._rooms.files, calls=1)
        async with self._rooms.fetches:
            self._call_if_running()
            yield

    async def wait_for_turn(self, pixels: int) -> None:
        await self._enter(self._rooms.files, calls=1)
        self._rooms.files.change(self, bytes=self.file_bytes)
        await self._enter(self._rooms.pixels, calls=1, pixels=pixels)

    @contextlib.asynccontextmanager
    async def decoding(self, pixels: int) -> AsyncIterator[None]:
        async with self._decoders:
            await self.wait_for_turn(pixels)
            if pixels > _FEW_PIXELS:
                await self._enter(self._rooms.all_jobs, pixels=pixels)
            self._rooms.pixels.change(self, pixels=pixels)
            self._rooms.all_jobs.change(self, pixels=pixels)
            yield

    def prepared(self, identity: int, tensor_bytes: int | None) -> None:
        """Notes that a prompt of the call has reached the engine, with its tensors if any."""
        self._rooms.all_jobs.leave(self)
        self._rooms.files.change(self, calls=0)
        self._rooms.pixels.change(self, calls=0)
        if tensor_bytes is not None:
            self._tensors[identity] = tensor_bytes  # a beam search sends the same ones many times
            self._rooms.pixels.change(self, pixels=sum(self._tensors.values()) // _BYTES_A_PIXEL)

    async def _enter(self, room: Room, **amounts: int) -> None:
        async with self._entering:
            call = self._call_if_running()
            if room not in self._entered:
                await room.enter(self, **amounts)
                self._entered.add(room)
                call.task.add_done_callback(lambda _: room.leave(self))
        self._call_if_running()

    def _call_if_running(self) -> Call:
        """Raises for an ended call. vLLM goes on with its other files after one has failed."""
        call = self._call()
        if call is None or call.finished:
            raise WorkerError(Code.REPLY_CUT_SHORT, "The request has ended.")
        return call


class MediaTurns:
    def __init__(self, limits: JobLimits, most_file_bytes: int) -> None:
        self._most_pixels = limits.max_job_pixels
        self._most_bytes = most_file_bytes if most_file_bytes > 0 else sys.maxsize
        self._all_jobs = Room(pixels=self._most_pixels)
        self._rooms: weakref.WeakKeyDictionary[object, _Rooms] = weakref.WeakKeyDictionary()
        self._uses: weakref.WeakKeyDictionary[Call, MediaUse] = weakref.WeakKeyDictionary()

    def find(self, call: Call) -> MediaUse | None:
        return self._uses.get(call)

    def use_of(self, call: Call) -> MediaUse:
        if call.job not in self._rooms:
            self._rooms[call.job] = _Rooms(
                files=Room(calls=_FETCHED_AT_ONCE, bytes=self._most_bytes),
                pixels=Room(calls=_PREPARED_AT_ONCE, pixels=self._most_pixels),
                all_jobs=self._all_jobs,
            )
        if call not in self._uses:
            self._uses[call] = MediaUse(call, self._rooms[call.job])
        return self._uses[call]
