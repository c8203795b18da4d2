"""Reads request bodies within RunPod's size limits, and builds JSON error replies."""

import base64
import json
import math
from typing import Any, NoReturn

from aiohttp import web

MB = 1024 * 1024
RUN_LIMIT = 10 * MB
RUNSYNC_LIMIT = 20 * MB
CHUNK_LIMIT = 1 * MB
RESULT_LIMIT = 20 * MB


def refusal(message: str, kind: type[web.HTTPError] = web.HTTPBadRequest) -> web.HTTPError:
    return kind(text=json.dumps({"error": message}), content_type="application/json")


async def read_object(request: web.Request, limit: int) -> dict[str, Any]:
    try:
        body = json.loads(await request.clone(client_max_size=limit).read(), parse_constant=_reject)
    except web.HTTPRequestEntityTooLarge:
        raise refusal(f"the body is over this route's limit of {limit // MB} MB") from None
    except (ValueError, RecursionError) as error:
        raise refusal(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise refusal("the body must be a JSON object")
    return body


async def read_form(request: web.Request, limit: int) -> dict[str, Any]:
    """Converts a multipart form to JSON, with each file encoded in base64."""
    try:
        form = await request.clone(client_max_size=limit * 3 // 4).post()
    except web.HTTPRequestEntityTooLarge:
        raise refusal(f"in base64, the upload is over the limit of {limit // MB} MB") from None
    except ValueError as error:
        raise refusal(f"the body is not a valid form: {error}") from None
    fields: dict[str, Any] = {}
    for name, part in form.items():
        if isinstance(part, web.FileField):
            with part.file:
                part = part.file.read()
        text = part if isinstance(part, str) else base64.b64encode(part).decode()
        if name.endswith("[]"):
            fields.setdefault(name.removesuffix("[]"), []).append(text)
        else:
            fields[name] = text.lower() == "true" if name == "stream" else text
    return fields


def seconds_from_ms(value: object, name: str) -> float:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        try:
            milliseconds = float(value)
            if 0 <= milliseconds < math.inf:
                return milliseconds / 1000
        except (ValueError, OverflowError):
            pass
    raise refusal(f"{name} must be a number of milliseconds, 0 or more")


def _reject(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value")
