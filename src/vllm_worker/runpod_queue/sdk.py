"""Loads the RunPod SDK and polls through it. A contract test checks what we rely on."""

import asyncio
import contextlib
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.runpod_queue.posts import Posts
from vllm_worker.system import environment, timers

# We call private functions of the SDK, so no other version will do. pyproject.toml pins it.
VERSION = "1.12.0"
_STALL_SECONDS = 60.0

# Their `__init__` files import the SDK's command line, SSH client and S3 uploader.
_HEAVY_PACKAGES = (
    "runpod",
    "runpod.cli",
    "runpod.cli.groups",
    "runpod.cli.groups.config",
    "runpod.serverless",
    "runpod.serverless.utils",
)
# Importing it spends a second identifying the CPU, and only the stock loop calls it.
_DEBUGGER = "runpod.serverless.utils.rp_debugger"


def sdk_version_fault() -> WorkerError | None:
    """Why the installed SDK cannot be used, if it is not the version that we are built on."""
    from importlib.metadata import version

    installed = version("runpod")
    if installed == VERSION:
        return None
    return WorkerError(
        Code.PACKAGE_MISSING,
        f"This worker needs version {VERSION} of the runpod package, but {installed} is installed.",
        f"Run `pip install runpod=={VERSION}` in the image, after your own packages.",
        Blame.DEPLOYMENT,
    )


def start_sdk_loop(
    handler: Callable[..., object], concurrency: int, *, refresh_worker: bool = False
) -> None:
    """Hand the process to the SDK's own loop, through its public API alone."""
    keep_outputs_out_of_the_log()
    import runpod

    runpod.serverless.start(
        {
            "handler": handler,
            "concurrency_modifier": lambda _current: concurrency,
            "return_aggregate_stream": True,
            "refresh_worker": refresh_worker,
        }
    )


def run_fitness_checks() -> None:
    """Run the SDK's host checks. A failed one is reported to the platform and raises."""
    # An SDK that is already imported may hold checks that the owner registered.
    with contextlib.nullcontext() if "runpod" in sys.modules else _private_sdk():
        fitness = _module("rp_fitness")
        # The SDK would exit before a job could be told.
        vars(fitness).update(_terminate_unhealthy=_refuse_host)
        asyncio.run(fitness.run_fitness_checks())


def _refuse_host(_status: int) -> None:
    message = "The host failed one of RunPod's fitness checks."
    raise WorkerError(Code.HOST_FAULT, message, "The worker's log names the check.", Blame.HOST)


class Sdk:
    """The SDK's URLs, transport and heartbeat, without its job loop."""

    def __init__(self) -> None:
        with _private_sdk():
            self._jobs = _module("rp_job")
            http = _module("rp_http")
            self._ping = _module("rp_ping")
            client = importlib.import_module("runpod.http_client")
        self.posts = Posts(http, client)
        self._session = client.AsyncClientSession()
        # Its own limit of ten minutes would fire after a long pause, with a job waiting unread.
        self._session._timeout = client.ClientTimeout(total=None)
        self._held: str | None = None
        self._closed = threading.Event()

    async def __aenter__(self) -> "Sdk":
        needed = ("RUNPOD_AI_API_KEY", "RUNPOD_POD_ID", "RUNPOD_WEBHOOK_PING")
        if all(environment.shared(name) for name in needed):
            # The SDK would fork for this, which copies a large process that has threads.
            threading.Thread(target=self._beat, name="runpod-heartbeat", daemon=True).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed.set()
        await self._session.close()
        await self.posts.close()

    def hold(self, job_id: str) -> None:
        """Name the job in heartbeats, without which the platform hands it to another worker."""
        self._jobs.job_progress.add(job_id)
        self._held = self._jobs.job_progress.get_job_list()

    def release(self, job_id: str) -> None:
        self._jobs.job_progress.remove(job_id)
        self._held = self._jobs.job_progress.get_job_list()

    async def take(self, count: int, on_reply: Callable[[], None]) -> bytes:
        """The jobs as JSON, unread: the SDK's `get_job` loses them all if it cannot read one."""
        async with self._session.get(self._jobs._job_get_url(count)) as reply:
            if reply.status in (204, 400):  # 400 is usual under FlashBoot
                return b""
            reply.raise_for_status()
            if reply.content_type != "application/json":
                return b""
            on_reply()
            parts: list[bytes] = []
            while True:
                async with timers.timeout(_STALL_SECONDS):
                    part = await reply.content.readany()
                if not part:
                    break
                parts.append(part)
        body = b"".join(parts)
        return body if b'"' in body else b""  # "[]" holds no job

    async def stop_signals(self) -> list[str]:
        return list(await self._jobs.get_stop_signals(self._session))

    def _beat(self) -> None:
        heartbeat = self._ping.Heartbeat()
        heartbeat.PING_INTERVAL = max(heartbeat.PING_INTERVAL, 1)
        heartbeat._mirror = SimpleNamespace(get=lambda: self._held)
        with heartbeat._session:
            while not self._closed.is_set():
                heartbeat._send_ping()
                self._closed.wait(heartbeat.PING_INTERVAL)


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"runpod.serverless.modules.{name}")


@contextlib.contextmanager
def _private_sdk() -> Iterator[None]:
    """Import single SDK modules, unchanged, without running their packages' `__init__` files.

    They leave `sys.modules` afterwards, so `import runpod` elsewhere still gets the whole SDK.
    """
    keep_outputs_out_of_the_log()
    outer = _pop_sdk_modules()
    try:
        for name in _HEAVY_PACKAGES:
            spec = importlib.util.find_spec(name)
            if spec is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.modules[_DEBUGGER] = ModuleType(_DEBUGGER)
        yield
    finally:
        _pop_sdk_modules()
        sys.modules.update(outer)


def _pop_sdk_modules() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == "runpod"]
    return {name: sys.modules.pop(name) for name in names}


def keep_outputs_out_of_the_log() -> None:
    """The SDK reads its log level at import, and its default, DEBUG, prints every output."""
    if environment.shared("RUNPOD_LOG_LEVEL") is not None:
        return
    environment.write({"RUNPOD_LOG_LEVEL": "INFO"})
    imported = sys.modules.get("runpod.serverless.modules.rp_logger")
    if imported:  # by the user's file
        imported.RunPodLogger.level = "INFO"
