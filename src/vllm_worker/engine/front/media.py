"""Bounds the memory of pictures, sound and video, which is far larger than their files.

A call's files are all fetched and measured before the first picture is decoded.
"""

import asyncio
import io
from collections.abc import Mapping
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
from vllm_worker.engine.call import App, Call, Message, Receive, Send, current_call
from vllm_worker.engine.front.media_turns import MediaTurns, MediaUse
from vllm_worker.engine.front.refusals import refusing
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.limits import JobLimits, exceeded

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


class MediaBudget:
    def __init__(self, limits: JobLimits) -> None:
        self._limits = limits
        self._turns = MediaTurns(limits, envs.VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB * 2**20)
        self._load, load_at_once = MediaConnector.load_from_url_async, MediaConnector.load_from_url

        async def load(connector: Any, url: str, media_io: Any, **options: Any) -> Any:
            if (call := current_call.get()) is None:
                return await self._load(connector, url, media_io, **options)
            use = self._turns.use_of(call)
            with refusing():
                if isinstance(media_io, Undecoded):
                    async with use.fetching():
                        data = await self._load(connector, url, media_io, **options)
                    use.file_bytes += len(data)
                    return data
                way = self._picture if isinstance(media_io, ImageMediaIO) else self._other
                return await way(use, connector, url, media_io, options)

        def load_in_thread(connector: Any, url: str, media_io: Any, **options: Any) -> Any:
            """The routes for embeddings and scores take this way."""
            if (call := current_call.get()) is None:
                return load_at_once(connector, url, media_io, **options)
            use = self._turns.use_of(call)
            if not isinstance(media_io, ImageMediaIO):
                return self._counted(use, load_at_once(connector, url, media_io, **options))
            data = load_at_once(connector, url, Undecoded(media_io.get_max_bytes()), **options)
            self._measure(use, data)
            return media_io.load_bytes(data)

        MediaConnector.load_from_url_async, MediaConnector.load_from_url = load, load_in_thread

    def in_turns(self, app: App, *, is_pooling: bool) -> App:
        """The routes for sound and for pooling decode in threads, where no call can wait."""

        async def wrapped(scope: Message, receive: Receive, send: Send) -> None:
            call, is_sound = current_call.get(), scope["path"].startswith("/v1/audio/")
            if call and (is_pooling or is_sound):
                await self._turns.use_of(call).wait_for_turn(self._clip if is_sound else 0)
            await app(scope, receive, send)

        return wrapped

    def note_prompt(self, call: Call, prompt: Any) -> None:
        """By now the call's files are tensors, which it holds until it ends."""
        if use := self._turns.find(call):
            inputs = prompt.get("decoder_prompt", prompt) if isinstance(prompt, dict) else {}
            tensors = inputs.get("mm_kwargs") if isinstance(inputs, dict) else None
            use.prepared(id(tensors), None if tensors is None else _bytes_in(tensors))

    @property
    def _clip(self) -> int:
        """vLLM bounds each clip, whose size is known only once it is decoded."""
        return self._limits.max_job_pixels // 8

    async def _picture(
        self, use: MediaUse, connector: Any, url: str, media_io: Any, options: Any
    ) -> Any:
        use.unmeasured += 1
        use.measured.clear()
        try:
            async with use.fetching():
                data = await self._fetch(
                    connector, url, Undecoded(media_io.get_max_bytes()), options
                )
            self._measure(use, data)
        finally:
            use.unmeasured -= 1
            if not use.unmeasured:
                use.measured.set()
        await use.measured.wait()
        async with use.decoding(use.pixels):
            return await asyncio.to_thread(media_io.load_bytes, data)

    async def _other(
        self, use: MediaUse, connector: Any, url: str, media_io: Any, options: Any
    ) -> Any:
        async with use.decoding(max(use.pixels, self._clip)):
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

    def _measure(self, use: MediaUse, data: bytes) -> None:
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
        use.pixels, use.file_bytes = use.pixels + pixels, use.file_bytes + len(data)
        self._limits.check("max_job_pixels", use.pixels, _WHAT)
        if 0 < (megabytes := envs.VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB) < use.file_bytes / 2**20:
            raise exceeded(
                "The pictures' files are too large", megabytes, "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB"
            )

    def _counted(self, use: MediaUse, loaded: Any) -> Any:
        media = getattr(loaded, "media", loaded)
        array = media[0] if isinstance(media, tuple) else media
        use.pixels += getattr(array, "nbytes", 0) // 4  # a pixel takes four bytes, as a sample does
        self._limits.check("max_job_pixels", use.pixels, _WHAT)
        return loaded


def _bytes_in(value: Any) -> int:
    """Of the tensors that vLLM made of a prompt's files."""
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    if isinstance(value, Mapping):
        return sum(map(_bytes_in, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_bytes_in, value))
    return _bytes_in(value.data) if hasattr(value, "data") else 0
