"""Starts the local endpoint and a real worker process, for tests and benchmarks.

with Endpoint(MAX_CONCURRENCY="4") as endpoint:
    endpoint.wait_ready()
    reply = endpoint.runsync({"prompt": "Hello"})
"""

import asyncio
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx

from vllm_worker.emulator import LOOPBACK_ONLY, LocalEndpoint, Supervisor, WorkerProcess

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[1]
HANDLER = (sys.executable, str(ROOT / "handler.py"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FINAL = frozenset({"COMPLETED", "FAILED", "CANCELLED", "TIMED_OUT"})
# Generous, because a first start downloads the model and a busy machine is slow.
START_TIMEOUT = 600.0

# Any upper-case variable may be a vLLM flag, so a worker inherits only these.
_INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_", "TMPDIR", "XDG_CACHE_HOME"),
    *("LD_LIBRARY_PATH", "CUDA_", "NVIDIA_", "PYTHONPATH", "VIRTUAL_ENV"),
    *("HF_", "HUGGINGFACE_", "SSL_CERT_", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
)


def worker_environment(**variables: str | None) -> dict[str, str]:
    """A small real model, no volume, and nothing dialled but loopback. None unsets a variable."""
    environment: dict[str, str | None] = {
        **{name: text for name, text in os.environ.items() if name.upper().startswith(_INHERITED)},
        **LOOPBACK_ONLY,
        "AWS_EC2_METADATA_DISABLED": "true",
        "PYTHONUNBUFFERED": "1",
        "MODEL_NAME": MODEL,
        "DTYPE": "float32",
        "MAX_MODEL_LEN": "1024",
        "BASE_PATH": "/nonexistent/runpod-volume",
        **variables,
    }
    return {name: value for name, value in environment.items() if value is not None}


class _PoolForEachThread(httpx.BaseTransport):
    """In a pool that threads share, one can close the socket that another has just taken."""

    def __init__(self) -> None:
        self._pools: dict[int, httpx.HTTPTransport] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        thread = threading.get_ident()
        if thread not in self._pools:
            # Loopback needs no TLS, and loading the certificates would take longer than a job.
            self._pools[thread] = httpx.HTTPTransport(verify=False)
        return self._pools[thread].handle_request(request)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()


def shared_client(url: str) -> httpx.Client:
    transport = _PoolForEachThread()
    return httpx.Client(base_url=url, timeout=START_TIMEOUT, transport=transport, trust_env=False)


def wait_for(condition: Callable[[], T], timeout: float = 30.0, what: str = "") -> T:
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what or condition}")
        time.sleep(0.02)
    return value


def error_of(reply: dict[str, Any]) -> dict[str, Any]:
    """The `code`, `message`, `hint` and `retryable` of a failed job."""
    assert reply["status"] == "FAILED", reply
    return dict(json.loads(reply["error"]))


def native_text(outputs: Sequence[Any]) -> str:
    """The first choice's text in a native job's outputs, whole or streamed."""
    return "".join(
        "".join(output["choices"][0]["tokens"]) for output in outputs if output.get("choices")
    )


@dataclass
class _Raw:
    text: str | None


def _with_raw_inputs(jobs: Any) -> str:
    if isinstance(jobs, list):
        return f"[{','.join(map(_with_raw_inputs, jobs))}]"
    if not isinstance(raw := jobs["input"], _Raw):
        return json.dumps(jobs)
    member = "" if raw.text is None else f'"input": {raw.text}, '
    return f'{{{member}"id": "{jobs["id"]}"}}'


class Endpoint:
    """The local endpoint on a thread of this process, and a worker process that serves it.

    Keywords in upper case are the worker's variables. `command=None` starts no worker.
    With `restart`, a worker that exits is replaced as soon as a job waits.
    """

    def __init__(
        self,
        *,
        command: Sequence[str] | None = HANDLER,
        restart: bool = False,
        **variables: str | None,
    ) -> None:
        self.local = LocalEndpoint()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._log = tempfile.NamedTemporaryFile("ab", suffix=".log")  # noqa: SIM115
        self._supervisor = None
        if command is not None:
            self._supervisor = Supervisor(
                self.local, command, worker_environment(**variables), restart=restart, log=self._log
            )

    def __enter__(self) -> Self:
        self._thread.start()
        self._await(self.local.start())
        self.url = self.local.url
        self.http = shared_client(self.url)
        if self._supervisor:
            self._await(self._supervisor.start())
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._supervisor:
            self._await(self._supervisor.stop(grace=5.0))
        if error_type:
            print(self.log[-6000:], file=sys.stderr)
        self.http.close()
        self._await(self.local.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._log.close()

    # The worker

    @property
    def workers(self) -> list[WorkerProcess]:
        assert self._supervisor, "this endpoint has no worker"
        return self._supervisor.workers

    @property
    def worker(self) -> WorkerProcess:
        """The newest one, with its `pid`, `exit_code` and `orphans`."""
        return self.workers[-1]

    @property
    def log(self) -> str:
        """All that its workers have written, to stdout and stderr."""
        return Path(self._log.name).read_text(errors="replace")

    def wait_ready(self, timeout: float = START_TIMEOUT) -> Self:
        """Wait until the worker asks for jobs, which one with a start-up fault does too."""
        worker, asking = self.worker, self.local.queue.workers
        wait_for(lambda: worker.id in asking or worker.exit_code is not None, timeout, "a worker")
        if worker.exit_code is not None:
            raise RuntimeError(f"the worker exited with {worker.exit_code}:\n{self.log[-6000:]}")
        return self

    def wait_log(self, text: str, timeout: float = 30.0) -> None:
        wait_for(lambda: text in self.log, timeout, f"{text!r} in the log")

    def wait_exit(self, timeout: float = 30.0) -> int:
        worker = self.worker
        wait_for(worker.gone.is_set, timeout, "the worker to exit")
        assert worker.exit_code is not None
        return worker.exit_code

    def worker_status(self) -> dict[str, Any]:
        reply = self.runsync({"route": "/worker/status"})
        assert reply["status"] == "COMPLETED", reply
        return dict(reply["output"][0])

    # Jobs

    def run(self, job_input: object, **policy: object) -> str:
        return str(self._post("/run", {"input": job_input, "policy": policy})["id"])

    def run_raw(self, *inputs: str | None) -> list[str]:
        """Jobs for one hand-out, whose inputs are unchecked JSON text. None has no input."""

        async def submit() -> list[str]:
            self.local.worker_api.dumps = _with_raw_inputs
            return [self.local.queue.submit(_Raw(text), 600).id for text in inputs]

        return self._await(submit())

    def runsync(self, job_input: object, timeout: float = 120.0) -> dict[str, Any]:
        return self._post(f"/runsync?wait={timeout * 1000:.0f}", {"input": job_input})

    def status(self, job_id: str) -> dict[str, Any]:
        return self._get(f"/status/{job_id}")

    def wait(self, job_id: str, timeout: float = 120.0) -> dict[str, Any]:
        wait_for(lambda: self.local.queue.jobs[job_id].is_final, timeout, f"job {job_id} to end")
        return self.status(job_id)

    def stream(self, job_id: str, timeout: float = 120.0) -> Iterator[Any]:
        """Each output as it arrives, until the job ends."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            reply = self._get(f"/stream/{job_id}")
            yield from (chunk["output"] for chunk in reply["stream"])
            if reply["status"] in FINAL:
                return
        raise TimeoutError(f"job {job_id} still streams after {timeout:g} s")

    def wait_streaming(self, job_id: str, timeout: float = 60.0) -> None:
        """Wait for the job's first output, and leave it unread."""
        wait_for(lambda: self.local.queue.jobs[job_id].unread_chunks, timeout, "a first output")

    def cancel(self, job_id: str) -> dict[str, Any]:
        return self._post(f"/cancel/{job_id}", None)

    def openai_client(self) -> Any:
        import openai

        return openai.OpenAI(base_url=f"{self.url}/openai/v1", api_key="local", max_retries=0)

    def runpod_client(self) -> Any:
        import runpod

        client = runpod.Endpoint("local", api_key="local")
        # What RUNPOD_ENDPOINT_BASE_URL sets, had it been known when the SDK was imported.
        client.rp_client.endpoint_url_base = f"{self.local.origin}/v2"
        return client

    # Faults between worker and platform

    def set_latency(self, seconds: float) -> None:
        self.local.worker_api.latency = seconds

    def outage(self, seconds: float, *, disconnect: bool = False) -> None:
        """Begin an outage and return; 0 ends one. Clients' routes keep working."""

        async def begin() -> None:
            self.local.worker_api.start_outage(seconds, disconnect)

        self._await(begin())

    def _get(self, path: str) -> dict[str, Any]:
        return dict(self.http.get(path).raise_for_status().json())

    def _post(self, path: str, body: object) -> dict[str, Any]:
        # httpx's own JSON encoding cannot carry a lone surrogate.
        return dict(self.http.post(path, content=json.dumps(body)).raise_for_status().json())

    def _await(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
