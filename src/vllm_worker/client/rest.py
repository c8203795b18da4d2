"""A client for RunPod's REST API, version 2."""

import contextlib
import json
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Required, TypedDict, TypeVar
from urllib.parse import quote

import msgspec
import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from vllm_worker.client.polling import polls
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system.variable_text import usable_variables

logger = logging.getLogger(__name__)

T = TypeVar("T")

_URL = "https://api.runpod.io/v2"
_TIMEOUT_SECONDS = 60
_LONGEST_WAIT_SECONDS = 120
_TOO_MANY_REQUESTS, _NOT_FOUND, _NO_CONTENT = 429, 404, 204
_MOST_PAGES = 200
_LOG_SECONDS = 3
KEY_HINT = "Set RUNPOD_API_KEY to a key from the console's settings, with access to Serverless."


class GpuSettings(TypedDict, total=False):
    pools: list[str] | None
    excludedTypes: list[str] | None
    count: int | None
    minCudaVersion: str | None
    allowedCudaVersions: list[str] | None


class _Scaling(TypedDict, total=False):
    type: str
    queueDelay: float | None
    requestCount: int | None


class Endpoint(TypedDict, total=False):
    """The fields of an endpoint that `deploy` reads or writes, by the API's names."""

    id: str
    name: str
    type: str
    image: str | None
    args: str | None
    ports: list[str] | None
    registry: str | None
    gpu: GpuSettings | None
    disk: int | None
    flashboot: str
    workers: dict[str, int | None] | None
    scaling: _Scaling | None
    timeout: int | None
    env: dict[str, str] | None
    networkVolumes: list[str] | None
    dataCenterIds: list[str] | None
    requestUrls: dict[str, str | None] | None


class _GpuPrice(TypedDict, total=False):
    serverless: float | None


class _DataCenter(TypedDict):
    id: str
    availability: str


class _CudaVersion(TypedDict):
    version: str
    available: bool


class CatalogueGpu(TypedDict, total=False):
    id: str
    availability: str | None
    dataCenters: list[_DataCenter] | None
    cudaVersions: list[_CudaVersion] | None
    pool: str | None
    memory: int | None
    manufacturer: str | None
    price: _GpuPrice | None


class _Catalogue(TypedDict, total=False):
    gpus: list[CatalogueGpu] | None


class _Volume(TypedDict, total=False):
    dataCenter: str | None


class EndpointWorker(TypedDict):
    id: str
    status: str


class _Workers(TypedDict):
    workers: list[EndpointWorker]


class _Pagination(TypedDict, total=False):
    hasNextPage: bool | None
    nextCursor: str | None


class _Page(TypedDict, total=False):
    endpoints: Required[list[dict[str, object]]]
    pagination: _Pagination | None


class NoAnswer(WorkerError):
    """RunPod gave no usable reply, so the request may or may not have been carried out."""


class _RetryPolicy(Retry):
    def is_retry(self, method: str, status_code: int, has_retry_after: bool = False) -> bool:
        # A request that met the rate limit was not carried out, so even a POST is safe to repeat.
        is_limited = status_code == _TOO_MANY_REQUESTS
        return is_limited or super().is_retry(method, status_code, has_retry_after)

    def parse_retry_after(self, retry_after: str) -> float:
        seconds = super().parse_retry_after(retry_after)
        if seconds > _LONGEST_WAIT_SECONDS:
            message = f"RunPod asks for a wait of {seconds:.0f} s."
            hint = f"Run this again in {seconds:.0f} seconds."
            raise WorkerError(Code.RUNPOD_REFUSED, message, hint, status=_TOO_MANY_REQUESTS)
        logger.info("RunPod asks for a wait of %d s", seconds)
        return seconds


# POST is left out: once it may have arrived, a second one could create a second endpoint.
_RETRIES = _RetryPolicy(
    total=4,
    other=0,
    redirect=False,
    allowed_methods={"GET", "PATCH", "DELETE"},
    status_forcelist=range(500, 600),
    backoff_factor=1,
    raise_on_status=False,
)


def api_key(variables: Mapping[str, str]) -> str | None:
    key = usable_variables(variables).get("RUNPOD_API_KEY", "").strip(" \t\r\n'\"")
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise WorkerError(Code.UNAUTHORIZED, "RUNPOD_API_KEY is not one word of ASCII.", KEY_HINT)
    return key or None


def rest_client(variables: Mapping[str, str]) -> "RestClient":
    key = api_key(variables)
    if not key:
        raise WorkerError(Code.UNAUTHORIZED, "There is no key.", KEY_HINT)
    return RestClient(key, variables)


def url_of(endpoint: Endpoint) -> str:
    """The address under which clients call the endpoint."""
    urls = endpoint.get("requestUrls") or {}
    if endpoint.get("type") == "LOAD_BALANCER":
        return (urls.get("base") or f"https://{endpoint['id']}.api.runpod.ai").rstrip("/")
    return (urls.get("run") or f"https://api.runpod.ai/v2/{endpoint['id']}").removesuffix("/run")


class RestClient:
    def __init__(self, key: str, variables: Mapping[str, str]) -> None:
        given = usable_variables(variables).get("RUNPOD_REST_URL", _URL).strip().rstrip("/")
        self._url = given.removesuffix("/v2") + "/v2"
        self._session = requests.Session()
        self._session.headers["Authorization"] = f"Bearer {key}"
        self._session.mount(f"{self._url}/serverless", HTTPAdapter(max_retries=_RETRIES))

    def gpus(self) -> list[CatalogueGpu]:
        """Asks once and briefly, because the caller has a table of prices to fall back on."""
        path = "/catalog/gpus?include=AVAILABILITY&product=SERVERLESS"
        return _as(_Catalogue, self._call("GET", path, timeout=1.5)).get("gpus") or []

    def endpoints(self) -> list[Endpoint]:
        return [_as_endpoint(each) for each in self._endpoints()]

    def find(self, name: str, *, by_id: bool = True) -> Endpoint | None:
        """The endpoint with this name or, with `by_id`, this id."""
        keys = ("name", "id") if by_id else ("name",)
        matches = [_as_endpoint(e) for e in self._endpoints() if name in map(e.get, keys)]
        if len(matches) > 1:
            ids = ", ".join(endpoint["id"] for endpoint in matches)
            message = f"Several endpoints are named {name}: {ids}."
            raise WorkerError(Code.INVALID_SETTINGS, message, "Rename all but one.")
        return matches[0] if matches else None

    def require(self, name: str) -> Endpoint:
        endpoint = self.find(name)
        if endpoint is None:
            message = f"This account has no endpoint with the name or id {name}."
            raise WorkerError(Code.INVALID_SETTINGS, message, "`vllm-worker list` shows them.")
        return endpoint

    def data_center_of(self, volume: str) -> str | None:
        """None if the key may not read volumes."""
        try:
            reply = self._call("GET", f"/network-volumes/{quote(volume, safe='')}")
        except WorkerError as error:
            if error.status != _NOT_FOUND:
                return None
            message = f"This account has no network volume with the id {volume}."
            hint = "Take the id, and not the name, from the console's Storage page."
            raise WorkerError(Code.INVALID_SETTINGS, message, hint) from None
        return _as(_Volume, reply).get("dataCenter")

    def workers(self, endpoint_id: str) -> list[EndpointWorker]:
        return _as(_Workers, self._call("GET", f"{_path_of(endpoint_id)}/workers"))["workers"]

    def log_of(self, endpoint_id: str, worker_id: str, lines: int) -> list[str]:
        """The last lines that can be had. RunPod's stream never ends, so it is read briefly."""
        url = f"{self._url}{_path_of(endpoint_id)}/workers/{quote(worker_id, safe='')}/logs"
        found: deque[str] = deque(maxlen=lines)
        end = time.monotonic() + _LOG_SECONDS
        with (
            contextlib.suppress(requests.RequestException, ValueError, KeyError, TypeError),
            self._session.get(
                url, params={"tail": lines}, stream=True, timeout=_LOG_SECONDS
            ) as log,
        ):
            for line in log.iter_lines(chunk_size=1):
                if line.startswith(b"data:"):
                    found.append(str(json.loads(line[5:])["line"]))
                if time.monotonic() > end:
                    break
        return list(found)

    def delete(self, endpoint_id: str) -> None:
        try:
            self._call("DELETE", _path_of(endpoint_id))
        except WorkerError as error:
            if error.status != _NOT_FOUND:  # an earlier try, whose reply was lost, has deleted it
                raise

    def create(self, body: Endpoint) -> Endpoint:
        """If the reply is lost, this looks for the new endpoint and does not ask for another."""
        try:
            return _as_endpoint(self._call("POST", "/serverless", body))
        except NoAnswer as error:
            for _ in polls(timeout=15, pause=3):
                endpoint = self.find(body["name"], by_id=False)
                if endpoint:
                    return endpoint
            hint = "Run this again in a minute. It will create the endpoint only if there is none."
            raise error.copy(hint=hint) from None

    def update(self, endpoint_id: str, body: Endpoint) -> Endpoint:
        return _as(Endpoint, self._call("PATCH", _path_of(endpoint_id), body))

    def _endpoints(self) -> Iterator[dict[str, object]]:
        path = "/serverless"
        cursors: set[str] = set()
        while True:
            page = _as(_Page, self._call("GET", path))
            yield from page["endpoints"]
            pagination = page.get("pagination") or {}
            if not pagination.get("hasNextPage"):
                return
            cursor = pagination.get("nextCursor")
            if not cursor or cursor in cursors or len(cursors) >= _MOST_PAGES:
                raise _no_answer("its pages do not end")
            cursors.add(cursor)
            path = f"/serverless?cursor={quote(cursor, safe='')}"

    def _call(
        self, method: str, path: str, body: Any = None, timeout: float = _TIMEOUT_SECONDS
    ) -> object:
        try:
            reply = self._session.request(
                method, self._url + path, json=body, timeout=timeout, allow_redirects=False
            )
        except requests.RequestException as error:
            raise _no_answer(f"{type(error).__name__} from {self._url}") from None
        if reply.status_code >= 300:
            raise _error_in(reply)
        try:
            return None if reply.status_code == _NO_CONTENT else reply.json()
        except ValueError:
            raise _no_answer(f"its reply (HTTP {reply.status_code}) is no JSON object") from None


def _path_of(endpoint_id: str) -> str:
    return f"/serverless/{quote(endpoint_id, safe='')}"


def _as(shape: type[T], reply: object) -> T:
    try:
        return msgspec.convert(reply, shape, strict=False)
    except msgspec.ValidationError as error:
        raise _no_answer(f"its reply has an unexpected form ({error})") from None


def _as_endpoint(reply: object) -> Endpoint:
    endpoint = _as(Endpoint, reply)
    if "id" not in endpoint:
        raise _no_answer("its reply has no id for the endpoint")
    endpoint.setdefault("name", endpoint["id"])
    return endpoint


def _no_answer(cause: str) -> NoAnswer:
    hint = "Check the network and RUNPOD_REST_URL, and run this again."
    return NoAnswer(Code.RUNPOD_UNREACHABLE, f"RunPod's API failed: {cause}.", hint, Blame.HOST)


def _error_in(reply: requests.Response) -> WorkerError:
    status = reply.status_code
    try:
        problem = dict(reply.json())
    except (ValueError, TypeError):
        problem = {}
    details = [problem.get("detail"), *(problem.get("errors") or ())]
    explanation = "; ".join(str(detail) for detail in details if detail)
    cause = f"HTTP {status}: {explanation[:1500]}" if explanation else f"HTTP {status}"
    if status >= 500 or status < 400:
        return _no_answer(cause)
    if status in (401, 403):
        return WorkerError(Code.UNAUTHORIZED, f"RunPod refused the key ({cause}).", KEY_HINT)
    hint = "Correct what it names. Nothing was changed."
    if status == _TOO_MANY_REQUESTS:
        hint = f"Run this again in {reply.headers.get('Retry-After', 'some')} seconds."
    message = f"RunPod refused the request ({cause})."
    return WorkerError(Code.RUNPOD_REFUSED, message, hint, status=status)
