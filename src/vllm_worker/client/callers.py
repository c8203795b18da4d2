"""Calls an endpoint as its clients do: through the queue, or straight over HTTP."""

import contextlib
import ipaddress
import json
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, NotRequired, TypedDict
from urllib.parse import urlsplit

import msgspec
import requests

from vllm_worker.client.polling import polls
from vllm_worker.client.rest import KEY_HINT, api_key
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError

logger = logging.getLogger(__name__)

_RUNPOD, _LOCAL = "https://api.runpod.ai/v2", "http://127.0.0.1:8000/v2"
_POLL_SECONDS = 0.25
_STREAM_POLL_SECONDS = 0.02
_NEWS_SECONDS = 15
_WAITING = ("IN_QUEUE", "IN_PROGRESS")

Body = dict[str, Any]


class _Job(TypedDict):
    status: str
    output: NotRequired[object]
    error: NotRequired[object]


def caller_for(endpoint: str, variables: Mapping[str, str], timeout: float) -> "Caller":
    url = endpoint.strip().rstrip("/")
    if "://" not in url:
        if not re.fullmatch(r"[\w-]+", url, re.ASCII):
            message = "That is neither an endpoint's id nor its URL."
            raise WorkerError(Code.INVALID_SETTINGS, message, "Give the id that `deploy` printed.")
        base = variables.get("RUNPOD_ENDPOINT_BASE_URL") or (_LOCAL if url == "local" else _RUNPOD)
        url = f"{base.rstrip('/')}/{url}"
    key = api_key(variables)
    if not _is_loopback(url) and not (key and url.startswith("https://")):
        problem = "The key is sent only over https." if key else "There is no key."
        raise WorkerError(Code.UNAUTHORIZED, problem, KEY_HINT)
    queue = re.match(r".*?/v2/[^/]+", url)
    if queue:
        return QueueCaller(queue[0], key, timeout)
    return Caller(url.removesuffix("/v1"), key, timeout)


def _is_loopback(url: str) -> bool:
    with contextlib.suppress(ValueError):
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


class Caller:
    """Calls a worker in HTTP mode, where each route is a path of the URL."""

    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.url, self._timeout = url, timeout
        self._session = requests.Session()
        self._session.trust_env = not _is_loopback(url)
        self._session.headers["Authorization"] = f"Bearer {key or 'local'}"

    def route(self, path: str, body: Body | None = None) -> object:
        for _ in self._waiting():
            try:
                return self._send(path, body).json()
            except WorkerError as error:
                if error.code != Code.STARTING:
                    raise
        raise self._timed_out()

    def openai(self, path: str, body: Body) -> object:
        return self.route(path, body)

    def token_counts(self, path: str, body: Body) -> Iterator[int]:
        """The tokens so far, as each part of a stream arrives."""
        options = {"include_usage": True, "continuous_usage_stats": True}
        with self._send(
            path, body | {"stream": True, "stream_options": options}, stream=True
        ) as reply:
            for line in reply.iter_lines(chunk_size=2**16):
                if line.startswith(b"data: {"):
                    yield _tokens_in(json.loads(line[6:]))

    def _waiting(self) -> Iterator[None]:
        """Polls until the timeout, and logs now and then that it still waits."""
        last_news = 0.0
        for waited in polls(self._timeout, _POLL_SECONDS):
            if waited - last_news > _NEWS_SECONDS:
                logger.info("waiting for %.0f s%s", waited, self._state())
                last_news = waited
            yield

    def _timed_out(self) -> WorkerError:
        message = f"The endpoint gave no answer in {self._timeout:g} s{self._state()}."
        hint = "Read the workers' logs: they may lack a GPU or the image, or exit at start."
        return WorkerError(Code.REQUEST_TIMEOUT, message, hint, Blame.HOST)

    def _state(self) -> str:
        return ""

    def _send(self, path: str, body: Body | None = None, stream: bool = False) -> requests.Response:
        method = "GET" if body is None else "POST"
        try:
            reply = self._session.request(
                method, self.url + path, json=body, timeout=(15, self._timeout), stream=stream
            )
        except requests.RequestException as error:
            message = f"{self.url} cannot be reached ({type(error).__name__})."
            hint = "Check the address. A local endpoint is started by `vllm-worker serve`."
            raise WorkerError(Code.RUNPOD_UNREACHABLE, message, hint, Blame.HOST) from None
        if reply.status_code in (401, 403):
            raise WorkerError(Code.UNAUTHORIZED, "The endpoint refused the key.", KEY_HINT)
        if not reply.ok:
            raise _failure(reply.text, f"HTTP {reply.status_code}")
        return reply


class QueueCaller(Caller):
    """Calls a queue endpoint, where each request is a job."""

    def route(self, path: str, body: Body | None = None) -> object:
        with self._job({"route": path, "body": body}) as job_id:
            for _ in self._waiting():
                job = self._status(job_id)
                if job["status"] not in _WAITING:
                    output = _output_of(job)
                    return output[0] if isinstance(output, list) and output else output
            raise self._timed_out()

    def openai(self, path: str, body: Body) -> object:
        return self._send(f"/openai{path}", body).json()

    def token_counts(self, path: str, body: Body) -> Iterator[int]:
        with self._job(body | {"stream": True}) as job_id:
            for _ in polls(self._timeout, _STREAM_POLL_SECONDS):
                part = self._send(f"/stream/{job_id}").json()
                if part["stream"]:
                    yield max(_tokens_in(chunk["output"]) for chunk in part["stream"])
                if part["status"] not in _WAITING:
                    break
            _output_of(self._status(job_id))

    def _status(self, job_id: str) -> _Job:
        return msgspec.convert(self._send(f"/status/{job_id}").json(), _Job)

    @contextlib.contextmanager
    def _job(self, job_input: Body) -> Iterator[str]:
        job_id = self._send("/run", {"input": job_input}).json()["id"]
        try:
            yield job_id
        except BaseException:
            with contextlib.suppress(WorkerError):  # left waiting, it would keep workers starting
                self._send(f"/cancel/{job_id}", {})
            raise

    def _state(self) -> str:
        with contextlib.suppress(WorkerError, ValueError, KeyError):
            workers = self._send("/health").json()["workers"]
            counts = ", ".join(f"{count} {state}" for state, count in workers.items() if count)
            return f" (workers: {counts or 'none yet'})"
        return ""


def _tokens_in(output: object) -> int:
    if isinstance(output, str):  # NATIVE_STREAM_FORMAT=sse
        counts = re.findall(r'"completion_tokens":(\d+)', output)
        return int(counts[-1]) if counts else 0
    if not isinstance(output, dict):
        raise TypeError("a part of a stream is neither text nor an object")
    error = output.get("error") or output.get("failure")
    if error:
        raise _failure(json.dumps(error), "a failed stream")
    usage = output.get("usage") or {}
    return int(usage.get("output") or usage.get("completion_tokens") or 0)


def _output_of(job: _Job) -> object:
    if job["status"] != "COMPLETED":
        raise _failure(str(job.get("error", "")), f"a job that is {job['status']}")
    return job.get("output")


def _failure(text: str, what: str) -> WorkerError:
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        error = json.loads(text)
        error = error.get("error", error)
        return WorkerError(str(error["code"]), error["message"], error.get("hint", ""))
    hint = "Check the endpoint's id, and read its workers' logs."
    return WorkerError(
        Code.RUNPOD_REFUSED, f"The endpoint answered with {what}: {text[:300]}", hint
    )
