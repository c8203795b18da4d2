"""vLLM's engine and its own ASGI app, started in this process. Importing this loads vLLM."""

import asyncio
import contextlib
import importlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

from fastapi import FastAPI
from vllm import envs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.system_utils import set_ulimit

from vllm_worker.engine import child_faults, plugin
from vllm_worker.engine.adapters import EngineAdapters
from vllm_worker.engine.arguments import parse_arguments
from vllm_worker.engine.call import App
from vllm_worker.engine.configuration import add_hooks_for_follower, configure
from vllm_worker.engine.faults import explain_start_failure, root_cause
from vllm_worker.engine.front import nan_watch
from vllm_worker.engine.front.cookies import keep_cookies_apart
from vllm_worker.engine.front.engine_client import GuardedEngine
from vllm_worker.engine.hooks.step_counter import Progress, step_counter
from vllm_worker.engine.patches import missing_names
from vllm_worker.engine.patches.engine_fork import forking_the_engine
from vllm_worker.engine.patches.engine_spawn import spawning_if_need_be
from vllm_worker.engine.patches.rope_settings import keeping_the_models_rope
from vllm_worker.engine.patches.rows import Feature
from vllm_worker.engine.prompts.start_check import check_tokenizer_of
from vllm_worker.engine.routes import flatten_routes, methods_by_path
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.limits import JobLimits
from vllm_worker.privacy.secrets import mask_secrets
from vllm_worker.system.processes import NewProcesses

logger = logging.getLogger(__name__)

_APP = "vllm.entrypoints.launchers.app"
_APP_STATE = "vllm.entrypoints.launchers.api_server.app_state"
_FRONT = "vllm_worker.engine.front.installation"


def on_cpu() -> bool:
    return bool(current_platform.is_cpu())


def gpu_count() -> int:
    # This asks NVML. Opening CUDA here would force vLLM to spawn its children.
    return int(current_platform.device_count()) if current_platform.is_cuda_alike() else 0


class Engine:
    """One AsyncLLMEngine behind vLLM's app. Start it on the loop that will run the jobs.

    The steps of its start are `configure`, `launch`, `build_app` and `probe`, in that order and
    all inside `starting`.
    """

    app: App
    _api: FastAPI  # vLLM's own app, which `app` may wrap
    _llm: GuardedEngine

    def __init__(
        self,
        *,
        guards_media: bool = True,
        own_adapters: Mapping[str, Path] = {},
        limits: JobLimits | None = None,
    ) -> None:
        self._limits = limits or JobLimits()
        self._own_adapters = own_adapters
        self.processes = NewProcesses()
        self._guards_media = guards_media
        self._progress = Progress()
        self._lifespan = contextlib.AsyncExitStack()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Turns whatever a step raises into a WorkerError that names the root cause."""
        with _explaining_failures():
            plugin.prepare_for_children()
            yield
        missing_names.check_start()
        child_faults.begin_serving()

    def configure(self, argv: Sequence[str]) -> None:
        set_ulimit()
        self._args = parse_arguments(argv)
        self._config = configure(self._args)
        check_tokenizer_of(self._config.model_config)

    async def launch(self, on_launch: Callable[[], None] | None = None) -> None:
        """Starts the engine's processes, and waits until they have loaded the model.

        With `on_launch`, the event loop runs on meanwhile, and calls it once the processes exist.
        """
        args, config = self._args, self._config
        loop = asyncio.get_running_loop()

        def launched() -> None:
            self.processes.seal()
            if on_launch:
                loop.call_soon_threadsafe(on_launch)

        def build() -> GuardedEngine:
            with (
                spawning_if_need_be(),
                forking_the_engine(config, (_APP, _APP_STATE, _FRONT), launched),
            ):
                return GuardedEngine.from_vllm_config(
                    config,
                    usage_context=UsageContext.OPENAI_API_SERVER,
                    stat_loggers=[step_counter(self._progress)],
                    enable_log_requests=args.enable_log_requests,
                    aggregate_engine_logging=args.aggregate_engine_logging,
                    disable_log_stats=args.disable_log_stats,
                )

        self._llm = await _in_lasting_thread(build) if on_launch else build()
        self.processes.seal()
        missing_names.check_start()
        await self._llm.reset_mm_cache()

    async def require_graphs(self) -> None:
        """Without torch.compile, vLLM drops CUDA graphs if they cannot hold the attention."""
        has_them = await self._llm.collective_rpc("has_cuda_graphs")
        if self._config.compilation_config.cudagraph_mode and not all(has_them):
            raise RuntimeError("This model's attention needs torch.compile for CUDA graphs.")

    async def build_app(self) -> None:
        args = self._args
        tasks = await self._llm.get_supported_tasks()
        self._probe = None
        if nan_watch.has_real_weights(self._llm):
            nan_watch.watch_for_nan(self._llm)
            self._probe = await nan_watch.send_probe(self._llm, tasks)  # it runs meanwhile
        api = self._api = importlib.import_module(_APP).build_app(
            args, tasks, self._llm.model_config
        )
        flatten_routes(api)
        # vLLM's handler for engine errors tells its HTTP server to exit, and fails without one.
        api.state.server = SimpleNamespace(should_exit=False)
        front, app_state = importlib.import_module(_FRONT), importlib.import_module(_APP_STATE)
        with front.guarding_parsers():
            await app_state.init_app_state(self._llm, api.state, args, tasks)
        await self._lifespan.enter_async_context(api.router.lifespan_context(api))
        self.app = front.fit_front(api, self._llm, tasks, self._limits)
        await self._set_up_adapters()
        if self._guards_media:
            from vllm_worker.engine.patches.media_guard import install_media_guard

            install_media_guard()
        keep_cookies_apart()

    async def _set_up_adapters(self) -> None:
        self.adapters = EngineAdapters(self._llm, self._api.state.openai_serving_models)
        args = self._args
        # The guards' loss can be told to a job that asks for an adapter. These come by other ways.
        has_others = args.lora_modules or args.default_mm_loras or self._own_adapters
        if has_others or envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
            missing_names.read_reports()
            missing_names.require(Feature.ADAPTERS, Blame.DEPLOYMENT)
        for name, path in self._own_adapters.items():
            await self.adapters.load(name, path)

    async def probe(self) -> None:
        """Checks the reply to the trial request that `build_app` sent."""
        await nan_watch.check_probe(self._llm, self._probe)

    def add_route(self, path: str, answer: Callable[[], object]) -> None:
        self._api.add_api_route(path, answer, response_model=None)

    def parse_tool_calls(self, parser_name: str) -> None:
        from vllm_worker.engine.front.tool_calls import parse_tool_calls

        parse_tool_calls(self._api, parser_name)

    @property
    def steps(self) -> int:
        return self._progress.steps

    @property
    def dead(self) -> bool:
        return bool(self._llm.errored)

    @property
    def is_stopped(self) -> bool:
        return self.processes.any_stopped()

    @property
    def pending(self) -> int:
        return int(self._llm.output_processor.get_num_unfinished_requests())

    @property
    def context_length(self) -> int:
        return int(self._llm.model_config.max_model_len)

    @property
    def vocabulary_size(self) -> int:
        return int(self._llm.model_config.get_vocab_size())

    @property
    def routes(self) -> dict[str, frozenset[str]]:
        return methods_by_path(self._api)

    def load(self) -> dict[str, int]:
        # The scheduler's figures date from its last step, and an abort makes no step.
        waiting = min(self._progress.waiting, self.pending)
        return {"running": self.pending - waiting, "waiting": waiting}

    def last_words(self) -> str:
        causes = child_faults.causes()
        return mask_secrets(str(causes[0]))[:1000] if causes else "its process was killed."


@contextlib.contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except WorkerError:
        raise
    except Exception as error:
        missing_names.check_start()
        logger.error("vLLM failed to start", exc_info=error)
        raise explain_start_failure(root_cause(error, child_faults.causes())) from error


def _in_lasting_thread(work: Callable[[], GuardedEngine]) -> asyncio.Future[GuardedEngine]:
    """The thread never ends, because the kernel would then kill the processes that it started."""
    outcome: Future[GuardedEngine] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        threading.Event().wait()

    threading.Thread(target=run, name="engine-parent", daemon=True).start()
    return asyncio.wrap_future(outcome)


def follow_head(argv: Sequence[str]) -> None:
    """Lends this node's devices to the head's engine, until a worker process ends."""
    from vllm.entrypoints.cli.serve import run_headless

    with _explaining_failures():
        plugin.prepare_for_children()
        args = parse_arguments([*argv, "--headless"])
        args.api_server_count = 0
        add_hooks_for_follower(args)
        with keeping_the_models_rope(args):
            run_headless(args)
