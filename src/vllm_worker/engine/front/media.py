"""Bounds the memory of pictures, sound and video, which is far larger than their files.

A job's files are all fetched and measured before the first picture is decoded.
"""

import asyncio
import io
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import pybase64
from PIL import Image
from vllm import envs
from vllm.exceptions import VLLMClientError
from vllm.multimodal.image import open_image
from vllm.multimodal.media import ImageMediaIO, MediaConnector

from vllm_worker.codes import Code
from vllm_worker.engine.call import Call, current_call
from vllm_worker.engine.front.refusing import refusing
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.job_limits import JobLimits, exceeded

_FETCHED_AT_ONCE = 8
_FEW_PIXELS = 4_000_000  # a job with no more never waits for room
_WHAT = "pixels and sound samples, or more"


class Undecoded:
    """For vLLM's connector, in place of a decoder."""

    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes = max_bytes

    def get_max_bytes(self) -> int | None:
        return self._max_bytes

    def load_bytes(self, data: bytes) -> bytes:
        return data

    def load_base64(self, media_type: str, data: str) -> bytes:
        return bytes(pybase64.b64decode(data, validate=True))

    def load_file(self, path: Path) -> bytes:
        with path.open("rb") as file:
            return file.read(self._max_bytes + 1 if self._max_bytes else -1)


@dataclass
class _Use:
    pixels: int = 0
    fetched_bytes: int = 0
    unmeasured: int = 0
    measured: asyncio.Event = field(default_factory=asyncio.Event)
    fetching: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_FETCHED_AT_ONCE))
    decoding: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))


class MediaBudget:
    """All jobs together decode no more at a time than one may."""

    def __init__(self, limits: JobLimits) -> None:
        self._limits = limits
        self._uses: weakref.WeakKeyDictionary[Call, _Use] = weakref.WeakKeyDictionary()
        self._held: dict[Call, int] = {}
        self._released = asyncio.Event()
        self._load, load_at_once = MediaConnector.load_from_url_async, MediaConnector.load_from_url

        async def load(connector: Any, url: str, media_io: Any, **options: Any) -> Any:
            call = current_call.get()
            if call is None or isinstance(media_io, Undecoded):
                return await self._load(connector, url, media_io, **options)
            way = self._picture if isinstance(media_io, ImageMediaIO) else self._other
            with refusing():
                use = self._uses.setdefault(call, _Use())
                return await way(call, use, connector, url, media_io, options)

        def load_in_thread(connector: Any, url: str, media_io: Any, **options: Any) -> Any:
            """The routes for embeddings and scores take this way."""
            use = self._uses.setdefault(call, _Use()) if (call := current_call.get()) else _Use()
            if not isinstance(media_io, ImageMediaIO):
                return self._counted(use, load_at_once(connector, url, media_io, **options))
            data = load_at_once(connector, url, Undecoded(media_io.get_max_bytes()), **options)
            self._measure(use, data)
            return media_io.load_bytes(data)

        MediaConnector.load_from_url_async, MediaConnector.load_from_url = load, load_in_thread

    def release(self, call: Call) -> None:
        if self._held.pop(call, None):
            self._released.set()
            self._released.clear()

    async def _picture(
        self, call: Call, use: _Use, connector: Any, url: str, media_io: Any, options: Any
    ) -> Any:
        use.unmeasured += 1
        use.measured.clear()
        try:
            async with use.fetching:
                _stop_if_over(call)
                data = await self._fetch(
                    connector, url, Undecoded(media_io.get_max_bytes()), options
                )
            self._measure(use, data)
        finally:
            use.unmeasured -= 1
            if not use.unmeasured:
                use.measured.set()
        await use.measured.wait()
        async with use.decoding:
            await self._wait_for_room(call, use.pixels)
            return await asyncio.to_thread(media_io.load_bytes, data)

    async def _other(
        self, call: Call, use: _Use, connector: Any, url: str, media_io: Any, options: Any
    ) -> Any:
        """vLLM bounds each clip, whose size is known only once it is decoded."""
        async with use.decoding:
            await self._wait_for_room(call, max(use.pixels, self._limits.max_job_pixels // 8))
            return self._counted(use, await self._fetch(connector, url, media_io, options))

    async def _fetch(self, connector: Any, url: str, media_io: Any, options: Any) -> Any:
        try:
            return await self._load(connector, url, media_io, **options)
        except VLLMClientError:
            raise
        except (TimeoutError, aiohttp.ClientError) as error:
            status = getattr(error, "status", None)
            cause = f"HTTP {status}" if status else type(error).__name__
            hint = "Check that the URL serves the file, or send it as a base64 data: URL."
            passes = bool(status) or isinstance(error, TimeoutError)
            blame = Blame.HOST if passes else Blame.REQUEST
            raise WorkerError(
                Code.MEDIA_UNREADABLE, f"Failed to fetch media: {cause}.", hint, blame
            ) from None

    def _measure(self, use: _Use, data: bytes) -> None:
        most, name = envs.VLLM_MAX_IMAGE_PIXELS, "VLLM_MAX_IMAGE_PIXELS"
        try:
            with open_image(io.BytesIO(data)) as image:  # reads the header alone
                pixels = image.width * image.height
        except Image.DecompressionBombError:
            raise exceeded("A picture has too many pixels", most, name) from None
        except (OSError, ValueError):
            pixels = 0  # the decoder will say what is wrong
        if 0 < most < pixels:
            raise exceeded(f"A picture has {pixels:,} pixels", most, name)
        use.pixels, use.fetched_bytes = use.pixels + pixels, use.fetched_bytes + len(data)
        self._limits.check("max_job_pixels", use.pixels, _WHAT)
        if 0 < (megabytes := envs.VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB) < use.fetched_bytes / 2**20:
            raise exceeded(
                "The pictures' files are too large", megabytes, "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB"
            )

    def _counted(self, use: _Use, loaded: Any) -> Any:
        media = getattr(loaded, "media", loaded)
        array = media[0] if isinstance(media, tuple) else media
        use.pixels += getattr(array, "nbytes", 0) // 4  # a pixel takes four bytes, as a sample does
        self._limits.check("max_job_pixels", use.pixels, _WHAT)
        return loaded

    async def _wait_for_room(self, call: Call, pixels: int) -> None:
        _stop_if_over(call)
        if pixels <= _FEW_PIXELS:
            return
        while (
            call not in self._held
            and self._held
            and pixels + sum(self._held.values()) > self._limits.max_job_pixels
        ):
            await self._released.wait()
        _stop_if_over(call)
        if call not in self._held:
            call.task.add_done_callback(lambda _: self.release(call))
        self._held[call] = pixels


def _stop_if_over(call: Call) -> None:
    """vLLM goes on with a job's other files when one has failed."""
    if call.finished:
        raise WorkerError(Code.REPLY_CUT_SHORT, "The request has ended.")
