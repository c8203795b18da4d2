"""RunPod's REST API, version 2."""

import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import requests

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system.variable_text import usable_variables

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_URL = "https://api.runpod.io/v2"
_ATTEMPTS = 5
_LONGEST_WAIT = 120
_PAUSE_SECONDS = 1.0
KEY_HINT = "Set RUNPOD_API_KEY to a key from the console's settings, with access to Serverless."


class NoAnswer(WorkerError):
    """The request may or may not have been carried out."""


def api_key(variables: Mapping[str, str]) -> str | None:
    key = usable_variables(variables).get("RUNPOD_API_KEY", "").strip(" \t\r\n'\"")
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise WorkerError(Code.UNAUTHORIZED, "RUNPOD_API_KEY is not one word of ASCII.", KEY_HINT)
    return key or None


class Rest:
    def __init__(self, key: str, variables: Mapping[str, str]) -> None:
        given = usable_variables(variables).get("RUNPOD_REST_URL", _URL).strip().rstrip("/")
        self._url = given.removesuffix("/v2") + "/v2"
        self._session = requests.Session()
        self._session.headers["Authorization"] = f"Bearer {key}"

    def gpus(self) -> list[Json]:
        """One quick try, since a table can stand in."""
        query = {"include": "AVAILABILITY", "product": "SERVERLESS"}
        reply = self._send("GET", "/catalog/gpus", params=query, timeout=1.5)
        return list(_read(reply).get("gpus") or ())

    def endpoints(self) -> Iterator[Json]:
        query: Json = {}
        seen = set()
        while True:
            page = self._call("GET", "/serverless", params=query)
            if not isinstance(page.get("endpoints"), list):
                raise _failed("its reply has no list of endpoints")
            yield from page["endpoints"]
            paging = page.get("pagination") or {}
            if not paging.get("hasNextPage"):
                return
            if not (cursor := paging.get("nextCursor")) or cursor in seen:
                raise _failed("its pages do not end")
            seen.add(cursor)
            query = {"cursor": cursor}

    def create(self, body: Json) -> Json:
        """Never repeated once it may have arrived."""
        return self._call("POST", "/serverless", json=body)

    def update(self, endpoint_id: str, body: Json) -> Json:
        return self._call("PATCH", f"/serverless/{quote(endpoint_id, safe='')}", json=body)

    def _call(self, method: str, path: str, **options: Any) -> Json:
        for attempt in range(1, _ATTEMPTS):
            try:
                reply = self._send(method, path, timeout=60, **options)
                if reply.status_code != 429:
                    return _read(reply)
            except NoAnswer:
                if method == "POST":
                    raise
                time.sleep(_PAUSE_SECONDS * attempt)
                continue
            told = reply.headers.get("Retry-After", "")
            if (seconds := int(told) if told.isdecimal() else 2**attempt) > _LONGEST_WAIT:
                return _read(reply)
            logger.info("RunPod asks for a wait of %d s", seconds)
            time.sleep(seconds)
        return _read(self._send(method, path, timeout=60, **options))

    def _send(self, method: str, path: str, **options: Any) -> requests.Response:
        try:
            return self._session.request(method, self._url + path, allow_redirects=False, **options)
        except requests.RequestException as error:
            raise _failed(f"{type(error).__name__} from {self._url}") from None


def _failed(cause: str) -> NoAnswer:
    hint = "Check the network and RUNPOD_REST_URL, and run this again."
    return NoAnswer(Code.RUNPOD_UNREACHABLE, f"RunPod's API failed: {cause}.", hint, Blame.HOST)


def _read(reply: requests.Response) -> Json:
    status = reply.status_code
    try:
        body = dict(reply.json())
    except (ValueError, TypeError):
        if status < 400:
            raise _failed(f"its reply (HTTP {status}) is no JSON object") from None
        body = {}
    if status < 300:
        return body
    said = "; ".join(map(str, filter(None, (body.get("detail"), *(body.get("errors") or ())))))
    cause = f"HTTP {status}" + (f": {said[:1500]}" if said else "")
    if status >= 500:
        raise _failed(cause)
    if status in (401, 403):
        raise WorkerError(Code.UNAUTHORIZED, f"RunPod refused the key ({cause}).", KEY_HINT)
    hint = "Correct what it names. Nothing was changed."
    if status == 429:
        hint = f"Run this again in {reply.headers.get('Retry-After', 'some')} seconds."
    raise WorkerError(
        Code.RUNPOD_REFUSED, f"RunPod refused the request ({cause}).", hint, status=status
    )
