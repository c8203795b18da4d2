"""Calls an endpoint as its clients do: through the queue, or straight over HTTP."""

import contextlib
import ipaddress
import json
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypedDict, TypeVar, cast
from urllib.parse import quote, urlsplit

import msgspec
import requests

from vllm_worker.client.polling import polls
from vllm_worker.client.replies import Job, error_of_reply, output_of, tokens_in
from vllm_worker.client.rest import KEY_HINT, Endpoint, RestClient, api_key, url_of
from vllm_worker.client.stuck_jobs import explain_wait
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError

logger = logging.getLogger(__name__)

_RUNPOD, _LOCAL = "https://api.runpod.ai/v2", "http://127.0.0.1:8000/v2"
_POLL_SECONDS = 0.25
_STREAM_POLL_SECONDS = 0.02
_NEWS_SECONDS = 15
_LONG_POLL_MS = 10_000
_REPLY_SECONDS = 60  # for the routes of RunPod's own API
# With NATIVE_STREAM_FORMAT=sse a stream has no usage, and each such event is about one token.
_EVENT_WITH_TEXT = re.compile(r'"(?:text|content|reasoning)": ?"[^"]')
_WAITING = ("IN_QUEUE", "IN_PROGRESS")

Body = dict[str, Any]
T = TypeVar("T")


class _Submitted(TypedDict):
    id: str


def caller_for(target: str, variables: Mapping[str, str], timeout: float) -> "Caller":
    """`target` is an endpoint's name, id or URL, or `local`."""
    url, key = target.strip().rstrip("/"), api_key(variables)
    base = variables.get("RUNPOD_ENDPOINT_BASE_URL", "").rstrip("/")
    rest = RestClient(key, variables) if key and "://" not in url and url != "local" else None
    endpoint = _look_up(rest, url) if rest else None
    if endpoint and (endpoint.get("type") == "LOAD_BALANCER" or not base):
        url = url_of(endpoint)
    elif "://" not in url:
        name = endpoint["id"] if endpoint else url
        if not re.fullmatch(r"[\w-]+", name, re.ASCII):
            message = "That is not the name, the id or the URL of an endpoint."
            raise WorkerError(Code.INVALID_SETTINGS, message, "`vllm-worker list` shows them.")
        url = f"{base or (_LOCAL if name == 'local' else _RUNPOD)}/{name}"
    if not _is_loopback(url) and not (key and url.startswith("https://")):
        problem = "The key is sent only over https." if key else "There is no key."
        raise WorkerError(Code.UNAUTHORIZED, problem, KEY_HINT)
    queue = re.match(r".*?/v2/[^/]+", url)
    caller = (QueueCaller if queue else Caller)(queue[0] if queue else url, key, timeout)
    if rest and endpoint:
        caller.endpoint = endpoint
        caller.explain_wait = lambda: explain_wait(rest, endpoint)
    return caller


def _look_up(rest: RestClient, name: str) -> Endpoint | None:
    """None if the key may call endpoints but not list them. The name is then taken for an id."""
    try:
        endpoint = rest.require(name)
    except WorkerError as error:
        if error.code == Code.INVALID_SETTINGS:
            raise
        return None
    if (endpoint.get("workers") or {}).get("max") == 0:
        message = f"The most workers of {name} is 0, as RunPod sets it after seven idle days."
        hint = "Deploy its file again, or run `vllm-worker deploy --name NAME --max-workers 3`."
        raise WorkerError(Code.INVALID_SETTINGS, message, hint, Blame.DEPLOYMENT)
    return endpoint


def _is_loopback(url: str) -> bool:
    with contextlib.suppress(ValueError):
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


class Caller:
    """Calls a worker in HTTP mode, where each route is a path of the URL."""

    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.url, self._key, self._timeout = url.removesuffix("/v1"), key, timeout
        self.endpoint: Endpoint = {}  # what RunPod's API says of it, if that can be asked
        self.explain_wait: Callable[[], str] = lambda: ""
        self._of_thread = threading.local()

    @property
    def _session(self) -> requests.Session:
        if not hasattr(self._of_thread, "session"):
            session = self._of_thread.session = requests.Session()
            session.trust_env = not _is_loopback(self.url)
            session.headers["Authorization"] = f"Bearer {self._key or 'local'}"
        return cast(requests.Session, self._of_thread.session)

    def job(self, job_input: object) -> object:
        """The job's output. Without a queue, only an input that names a route can be run."""
        match job_input:
            case {"openai_route": str(path), "openai_input": dict(body)} | {
                "route": str(path),
                "body": dict(body),
            } if re.fullmatch(r"(/\w+)+", path):
                return self.route(path, body)
        hint = 'Write each input as {"route": "/v1/chat/completions", "body": {...}}.'
        raise WorkerError(Code.INVALID_SETTINGS, "This endpoint has routes, and no jobs.", hint)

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
                    yield tokens_in(json.loads(line[6:]))

    def _waiting(self) -> Iterator[None]:
        """Polls until the timeout, and logs now and then that it still waits."""
        last_news, cause = 0.0, ""
        for waited in polls(self._timeout, _POLL_SECONDS):
            if waited - last_news > _NEWS_SECONDS:
                logger.info("waiting for %.0f s%s", waited, self._state())
                last_news, said, cause = waited, cause, self.explain_wait()
                if cause and cause != said:
                    logger.info("%s", cause)
            yield

    def _timed_out(self) -> WorkerError:
        message = f"The endpoint gave no answer in {self._timeout:g} s{self._state()}."
        hint = "Read the workers' logs: they may lack a GPU or the image, or exit at start."
        return WorkerError(Code.REQUEST_TIMEOUT, message, self.explain_wait() or hint, Blame.HOST)

    def _state(self) -> str:
        return ""

    def _send(
        self,
        path: str,
        body: Body | None = None,
        stream: bool = False,
        seconds: float | None = None,
    ) -> requests.Response:
        method, timeout = "GET" if body is None else "POST", (15, seconds or max(self._timeout, 5))
        # As UTF-8, a job takes no more bytes than its line did. A lone surrogate gets its escape.
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
        data = None if body is None else text.encode(errors="backslashreplace")
        headers = {"Content-Type": "application/json"}
        try:
            reply = self._session.request(
                method, self.url + path, data=data, headers=headers, timeout=timeout, stream=stream
            )
        except requests.RequestException as error:
            message = f"{self.url} cannot be reached ({type(error).__name__})."
            hint = "Check the address. A local endpoint is started by `vllm-worker serve`."
            raise WorkerError(Code.RUNPOD_UNREACHABLE, message, hint, Blame.HOST) from None
        if reply.status_code in (401, 403):
            raise WorkerError(Code.UNAUTHORIZED, "The endpoint refused the key.", KEY_HINT)
        if not reply.ok:
            raise error_of_reply(reply)
        return reply


class QueueCaller(Caller):
    """Calls a queue endpoint, where each request is a job."""

    def route(self, path: str, body: Body | None = None) -> object:
        return self.job({"route": path, "body": body})

    def job(self, job_input: object) -> object:
        with self._job(job_input) as job_id:
            for _ in self._waiting():
                job = self._status(job_id)
                if job["status"] not in _WAITING:
                    return output_of(job)
            raise self._timed_out()

    def submit(self, job_input: object) -> str:
        return self._ask(_Submitted, "/run", {"input": job_input})["id"]

    def final_status(self, job_id: str) -> Job | None:
        """Waits a few seconds for the job to end."""
        started = time.monotonic()
        job = self._ask(Job, f"/status-sync/{job_id}?wait={_LONG_POLL_MS}")
        if job["status"] not in _WAITING:
            return job
        time.sleep(max(0, started + 1 - time.monotonic()))
        return None

    def cancel(self, job_id: str) -> None:
        with contextlib.suppress(WorkerError):
            self._send(f"/cancel/{quote(job_id, safe='')}", {}, seconds=5)

    def openai(self, path: str, body: Body) -> object:
        return self._send(f"/openai{path}", body).json()

    def token_counts(self, path: str, body: Body) -> Iterator[int]:
        tokens = 0
        with self._job(body | {"stream": True}) as job_id:
            for _ in polls(self._timeout, _STREAM_POLL_SECONDS):
                part = self._send(f"/stream/{job_id}").json()
                for output in (chunk["output"] for chunk in part["stream"]):
                    if isinstance(output, str):
                        tokens += len(_EVENT_WITH_TEXT.findall(output))
                    else:
                        tokens = max(tokens, tokens_in(output))
                if part["stream"]:
                    yield tokens
                if part["status"] not in _WAITING:
                    break
            output_of(self._status(job_id))

    def _status(self, job_id: str) -> Job:
        return self._ask(Job, f"/status/{job_id}")

    def _ask(self, shape: type[T], path: str, body: Body | None = None) -> T:
        reply = self._send(path, body, seconds=_REPLY_SECONDS)
        try:
            return msgspec.convert(reply.json(), shape)
        except (ValueError, msgspec.ValidationError):
            message = f"{self.url} does not answer as an endpoint's queue does."
            raise WorkerError(Code.RUNPOD_REFUSED, message, "Check the address.") from None

    @contextlib.contextmanager
    def _job(self, job_input: object) -> Iterator[str]:
        job_id = self.submit(job_input)
        try:
            yield job_id
        except BaseException:
            self.cancel(job_id)  # left waiting, it would keep workers starting
            raise

    def _state(self) -> str:
        with contextlib.suppress(WorkerError, ValueError, KeyError):
            workers = self._send("/health").json()["workers"]
            counts = ", ".join(f"{count} {state}" for state, count in workers.items() if count)
            return f" (workers: {counts or 'none yet'})"
        return ""
