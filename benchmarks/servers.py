"""The two things compared, each started as a new container would be: no home, no local disk."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from testbed.harness import START_TIMEOUT, Endpoint, shared_client, worker_environment
from vllm_worker.engine.device import is_cpu_build

Body = dict[str, Any]

FLAGS = {"max_model_len": "1024"}
if is_cpu_build():
    FLAGS |= {"dtype": "float32", "enforce_eager": "true", "kv_cache_memory_bytes": str(2**30)}
# Two engines share one GPU's memory while their speeds are compared.
SIDE_BY_SIDE_FLAGS = FLAGS if is_cpu_build() else FLAGS | {"gpu_memory_utilization": "0.4"}
FIRST_REQUEST = {"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}


@dataclass
class Server:
    pid: int
    seconds_to_first_result: float
    complete: Callable[[Body], Body]
    endpoint: Endpoint | None = None
    url: str = ""  # of vLLM's own server

    def memory_mb(self) -> float:
        return sum(process.memory_full_info().pss for process in self._processes()) / 1e6

    def pause(self) -> None:
        for process in self._processes():
            process.suspend()

    def resume(self) -> None:
        for process in self._processes():
            process.resume()
        time.sleep(0.2)  # for the timers that came due meanwhile

    def _processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]


@contextlib.contextmanager
def _new_container(volume: Path) -> Iterator[dict[str, str | None]]:
    with tempfile.TemporaryDirectory() as home:
        yield {
            "HOME": home,
            "TMPDIR": home,
            "XDG_CACHE_HOME": None,
            "DTYPE": None,
            "HF_HOME": str(volume / "huggingface-cache"),
            "HF_HUB_CACHE": str(volume / "huggingface-cache" / "hub"),
        }


@contextlib.contextmanager
def ours(
    model: str, volume: Path, flags: dict[str, str] = FLAGS, **options: Any
) -> Iterator[Server]:
    """`python handler.py` behind the local endpoint, with its first job already queued."""
    flags = {name.upper(): value for name, value in flags.items()}
    with _new_container(volume) as container:
        variables = container | flags | {"MODEL_NAME": model, "BASE_PATH": str(volume)} | options
        started = time.monotonic()
        with Endpoint(**variables) as endpoint:

            def complete(body: Body) -> Body:
                job = {"openai_route": "/v1/completions", "openai_input": body}
                reply = endpoint.runsync(job, timeout=300)
                assert reply["status"] == "COMPLETED", reply
                return dict(reply["output"][0])

            complete(FIRST_REQUEST)
            yield Server(endpoint.worker.pid, time.monotonic() - started, complete, endpoint)


@contextlib.contextmanager
def baseline(
    model: str, volume: Path, caches: Path, *, offline: bool, flags: dict[str, str] = FLAGS
) -> Iterator[Server]:
    """vLLM's own server, called directly. It keeps all its start-up caches in `caches`."""
    kept = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "CUDA_CACHE_PATH")
    variables: dict[str, str | None] = {name: str(caches / name.lower()) for name in kept}
    variables["HF_HUB_OFFLINE"] = str(int(offline))
    with (
        _new_container(volume) as container,
        vllm_server(sys.executable, model, flags, container | variables) as server,
    ):
        yield server


@contextlib.contextmanager
def vllm_server(
    python: str, model: str, flags: dict[str, str], variables: dict[str, str | None]
) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [python, "-m", "vllm.entrypoints.launchers.api_server.entry"]
    command += ["--model", model, "--host", "127.0.0.1", "--port", str(port)]
    for name, value in flags.items():
        command += [f"--{name.replace('_', '-')}", *([] if value == "true" else [value])]
    url = f"http://127.0.0.1:{port}"
    client = shared_client(url)

    def complete(body: Body) -> Body:
        return dict(client.post("/v1/completions", json=body).raise_for_status().json())

    with tempfile.TemporaryFile("w+") as log, client:
        environment = worker_environment(**variables)
        started = time.monotonic()
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            while process.poll() is None and time.monotonic() - started < START_TIMEOUT:
                with contextlib.suppress(httpx.ConnectError):
                    complete(FIRST_REQUEST)
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(f"vLLM's server did not start:\n{log.read()[-4000:]}")
            yield Server(process.pid, time.monotonic() - started, complete, url=url)
        finally:
            process.terminate()  # it frees its shared memory only on a normal exit
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
