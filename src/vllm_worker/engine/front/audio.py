"""Turns a JSON request for transcription or translation into the upload that vLLM takes."""

import base64
import binascii
import json
import re
from collections.abc import Iterator

import msgspec
from starlette.responses import JSONResponse
from urllib3 import encode_multipart_formdata
from vllm import envs

from vllm_worker.codes import Code
from vllm_worker.engine.call import App, Message, Receive, Send
from vllm_worker.engine.front.media import Undecoded, file_bytes
from vllm_worker.engine.front.media_connector import new_connector
from vllm_worker.engine.front.protocols import ModelConfig
from vllm_worker.errors import WorkerError

_URL = re.compile(r"[a-z]+://|data:|file:", re.IGNORECASE)
_FIELD = re.compile(r"[a-z_]+(\[\])?")
_MOST_FIELDS = 1000  # Starlette's limit for a form
_SEND_IT_SO = 'Send "file" as base64, as a base64 data: URL, or as a public URL.'


class _NotFetched(Exception):
    pass


class _AudioFile(Undecoded):
    def __init__(self) -> None:
        super().__init__(int(envs.VLLM_MAX_AUDIO_CLIP_FILESIZE_MB * 2**20))

    def load_base64(self, media_type: str, data: str) -> bytes:
        return _decode(data)


def taking_audio_as_json(app: App, model: ModelConfig) -> App:
    async def wrapped(scope: Message, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        is_json = headers.get(b"content-type") == b"application/json"
        if not (is_json and scope["path"].startswith("/v1/audio/")):
            await app(scope, receive, send)
            return
        try:
            fields = msgspec.json.decode((await receive())["body"] or b"{}", type=dict)
        except msgspec.DecodeError:
            raise WorkerError(Code.INVALID_REQUEST, "The body is not JSON.", _SEND_IT_SO) from None
        try:
            audio = await _audio_of(fields.pop("file", None), model)
        except _NotFetched as error:  # the reply is the one that vLLM gives for an image
            reply = JSONResponse({"error": {"message": str(error), "code": 400}}, 400)
            await reply(scope, receive, send)
            return
        body, content_type = encode_multipart_formdata([*_form(fields), ("file", ("audio", audio))])
        headers |= {b"content-type": content_type.encode(), b"content-length": b"%d" % len(body)}
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_form() -> Message:
            return unread.pop() if unread else await receive()

        await app({**scope, "headers": list(headers.items())}, receive_form, send)

    return wrapped


async def _audio_of(file: object, model: ModelConfig) -> bytes:
    if not (file and isinstance(file, str)):
        raise WorkerError(Code.INVALID_REQUEST, '"file" is missing, or is not text.', _SEND_IT_SO)
    file = file.strip()
    if not _URL.match(file):
        return _decode(file)
    connector = new_connector(
        allowed_local_media_path=model.allowed_local_media_path,
        allowed_media_domains=model.allowed_media_domains,
    )
    try:
        timeout = envs.VLLM_AUDIO_FETCH_TIMEOUT
        loaded = await connector.load_from_url_async(file, _AudioFile(), fetch_timeout=timeout)
        return file_bytes(loaded)
    except WorkerError:
        raise
    except Exception as error:
        raise _NotFetched(f"Failed to fetch media: {str(error) or type(error).__name__}") from None


def _decode(text: str) -> bytes:
    # The `base64` command breaks lines, and URL-safe encoders change two letters and the padding.
    compact = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(compact + "=" * (-len(compact) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        message = '"file" is neither base64 nor a URL. A path means nothing to the worker.'
        raise WorkerError(Code.MEDIA_UNREADABLE, message, _SEND_IT_SO) from None


def _form(fields: dict[str, object]) -> Iterator[tuple[str, str]]:
    options = fields.pop("stream_options", None)
    if isinstance(options, dict):
        fields |= {f"stream_{name}": value for name, value in options.items()}
    count = sum(len(value) if isinstance(value, list) else 1 for value in fields.values())
    if count > _MOST_FIELDS:
        raise WorkerError(
            Code.LIMIT_EXCEEDED, f"The body has over {_MOST_FIELDS} fields.", "Send fewer."
        )
    for name, value in fields.items():
        if not _FIELD.fullmatch(name):
            raise WorkerError(
                Code.UNKNOWN_FIELD, "A field's name is none of this route's.", "Remove it."
            )
        if name == "timestamp_granularities":
            name += "[]"
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                yield name, item if isinstance(item, str) else json.dumps(item)
