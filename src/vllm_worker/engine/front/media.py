"""Limits the memory that images, audio and video take, which is far more than their files do.

All images of a call are fetched and measured before the first one is decoded.
"""

import asyncio
import io
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Protocol

import aiohttp
import pybase64
from PIL import Image
from vllm import envs
from vllm.exceptions import VLLMClientError
from vllm.multimodal.image import open_image
from vllm.multimodal.media import ImageMediaIO

from vllm_worker.codes import Code
from vllm_worker.engine.call import App, Call, Message, Receive, Send, current_call
from vllm_worker.engine.front.media_turns import MediaTurns, MediaUse
from vllm_worker.engine.front.protocols import Prompt
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.limits import JobLimits, exceeded

_WHAT = "pixels and sound samples, or more"
_SERVER_ERROR = 500


class Decoder(Protocol):
    """vLLM's MediaIO."""

    def get_max_bytes(self) -> int | None: ...
    def load_bytes(self, data: bytes) -> object: ...


# Each fetches one URL, and returns what the decoder makes of the file.
_Load = Callable[[Decoder], object]
_LoadAsync = Callable[[Decoder], Awaitable[object]]


class Undecoded:
    """A decoder that returns the file's bytes as they are."""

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

    async def load(self, call: Call, load: _LoadAsync, decoder: Decoder) -> object:
        use = self._turns.use_of(call)
        if isinstance(decoder, Undecoded):
            async with use.fetching():
                data = file_bytes(await load(decoder))
            use.file_bytes += len(data)
            return data
        if isinstance(decoder, ImageMediaIO):
            return await self._load_image(use, load, decoder)
        async with use.decoding(max(use.pixels, self._clip)):
            return self._counted(use, await _fetch(load, decoder))

    def load_in_thread(self, call: Call, load: _Load, decoder: Decoder) -> object:
        use = self._turns.use_of(call)
        if not isinstance(decoder, ImageMediaIO):
            return self._counted(use, load(decoder))
        data = file_bytes(load(Undecoded(decoder.get_max_bytes())))
        self._measure(use, data)
        return decoder.load_bytes(data)

    def in_turns(self, app: App, *, is_pooling: bool) -> App:
        """The audio and pooling routes decode in threads, so their calls wait before they start."""

        async def wrapped(scope: Message, receive: Receive, send: Send) -> None:
            call, is_sound = current_call.get(), scope["path"].startswith("/v1/audio/")
            if call and (is_pooling or is_sound):
                await self._turns.use_of(call).wait_for_turn(self._clip if is_sound else 0)
            await app(scope, receive, send)

        return wrapped

    def note_prompt(self, call: Call, prompt: Prompt) -> None:
        """By now the call's files have become tensors, which it holds until it ends."""
        use = self._turns.find(call)
        if use:
            tensors = (prompt.get("decoder_prompt") or prompt).get("mm_kwargs")
            use.prepared(id(tensors), None if tensors is None else _bytes_in(tensors))

    @property
    def _clip(self) -> int:
        """The room that is reserved for audio or video, whose size is known only once decoded."""
        return self._limits.max_job_pixels // 8

    async def _load_image(self, use: MediaUse, load: _LoadAsync, decoder: Decoder) -> object:
        use.unmeasured += 1
        use.measured.clear()
        try:
            async with use.fetching():
                data = file_bytes(await _fetch(load, Undecoded(decoder.get_max_bytes())))
            self._measure(use, data)
        finally:
            use.unmeasured -= 1
            if not use.unmeasured:
                use.measured.set()
        await use.measured.wait()
        async with use.decoding(use.pixels):
            return await asyncio.to_thread(decoder.load_bytes, data)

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
        megabytes = envs.VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB
        if 0 < megabytes < use.file_bytes / 2**20:
            raise exceeded(
                "The pictures' files are too large", megabytes, "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB"
            )

    def _counted(self, use: MediaUse, loaded: object) -> object:
        media = getattr(loaded, "media", loaded)
        array = media[0] if isinstance(media, tuple) else media
        use.pixels += getattr(array, "nbytes", 0) // 4  # a pixel takes four bytes, as a sample does
        self._limits.check("max_job_pixels", use.pixels, _WHAT)
        return loaded


def file_bytes(loaded: object) -> bytes:
    """What a connector has loaded with `Undecoded`."""
    assert isinstance(loaded, bytes | bytearray)
    return bytes(loaded)


async def _fetch(load: _LoadAsync, decoder: Decoder) -> object:
    try:
        return await load(decoder)
    except VLLMClientError as error:
        # From 0.36 on, vLLM blames the request for a fault of the media's host too.
        fault = error.__cause__
        while fault and not isinstance(fault, TimeoutError | aiohttp.ClientError):
            fault = fault.__cause__
        if isinstance(fault, TimeoutError) or getattr(fault, "status", 0) >= _SERVER_ERROR:
            raise _not_fetched(fault) from None
        raise
    except (TimeoutError, aiohttp.ClientError) as error:
        raise _not_fetched(error) from None


def _not_fetched(error: BaseException | None) -> WorkerError:
    status = getattr(error, "status", None)
    cause = f"HTTP {status}" if status else type(error).__name__
    hint = "Check that the URL serves the file, or send it as a base64 data: URL."
    may_pass = bool(status) or isinstance(error, TimeoutError)
    blame = Blame.HOST if may_pass else Blame.REQUEST
    return WorkerError(Code.MEDIA_UNREADABLE, f"Failed to fetch media: {cause}.", hint, blame)


def _bytes_in(value: object) -> int:
    """The size of the tensors that vLLM has made of a prompt's files."""
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    if isinstance(value, Mapping):
        return sum(map(_bytes_in, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_bytes_in, value))
    return _bytes_in(value.data) if hasattr(value, "data") else 0
