"""vLLM's engine and its own ASGI app, started in this process. Importing this loads vLLM."""

import asyncio
import contextlib
import importlib
import io
import logging
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.launcher import validate_api_server_args
from vllm.logger import configure_logging_from_args
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.system_utils import set_ulimit
from vllm.v1.metrics.loggers import StatLoggerBase

from vllm_worker.codes import Code
from vllm_worker.engine import child_faults
from vllm_worker.engine.adapters import EngineAdapters
from vllm_worker.engine.faults import explain_start_failure, root_cause
from vllm_worker.engine.front import nan_watch
from vllm_worker.engine.front.cookies import keep_cookies_apart
from vllm_worker.engine.front.engine_client import GuardedEngine
from vllm_worker.engine.patches import missing_names
from vllm_worker.engine.patches.engine_fork import forking_the_engine
from vllm_worker.engine.patches.engine_spawn import spawning_if_need_be
from vllm_worker.engine.patches.inspection import (
    inspecting_models_cheaply,
    sizing_fusion_without_cuda,
)
from vllm_worker.engine.patches.rope_settings import keeping_the_models_rope
from vllm_worker.engine.prompts.start_check import check_tokenizer_of
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.limits import JobLimits
from vllm_worker.privacy.secrets import mask_secrets
from vllm_worker.system.processes import NewProcesses

try:
    cli_args = importlib.import_module("vllm.entrypoints.common.cli_args")
except ModuleNotFoundError:  # its place before 0.35
    cli_args = importlib.import_module("vllm.entrypoints.launchers.cli_args")

logger = logging.getLogger(__name__)

_APP = "vllm.entrypoints.launchers.app"
_APP_STATE = "vllm.entrypoints.launchers.api_server.app_state"
_FRONT = "vllm_worker.engine.front.installation"


def on_cpu() -> bool:
    return bool(current_platform.is_cpu())


def gpu_count() -> int:
    # This asks NVML. Opening CUDA here would force vLLM to spawn its children.
    return int(current_platform.device_count()) if current_platform.is_cuda_alike() else 0


def parse_arguments(argv: Sequence[str]) -> Namespace:
    complaint = io.StringIO()
    parser = cli_args.make_arg_parser(FlexibleArgumentParser())
    try:
        with contextlib.redirect_stderr(complaint):
            args: Namespace = parser.parse_args(list(argv))
    except SystemExit:
        raise WorkerError(
            Code.INVALID_SETTINGS,
            f"vLLM refused a flag: {complaint.getvalue().rpartition('error: ')[2]}",
            "Correct the variable of that name, in upper case.",
            Blame.DEPLOYMENT,
        ) from None
    configure_logging_from_args(args)
    cli_args.validate_parsed_serve_args(args)
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    validate_api_server_args(args)
    return args


class Engine:
    """One AsyncLLMEngine behind vLLM's app. Start it on the loop that will run the jobs.

    The steps of its start are `configure`, `launch`, `build_app` and `probe`, in that order and
    all inside `starting`.
    """

    def __init__(
        self,
        *,
        guards_media: bool = True,
        own_adapters: Mapping[str, Path] = {},
        limits: JobLimits | None = None,
    ) -> None:
        self._limits = limits or JobLimits()
        self._own_adapters = own_adapters
        self.app: Any = None
        self._api: Any = None  # vLLM's own app, which `app` may wrap
        self.processes = NewProcesses()
        self._guards_media = guards_media
        self.steps = 0
        self._scheduler: Any = None
        self._llm: Any = None
        self._lifespan = contextlib.AsyncExitStack()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Turns whatever a step raises into a WorkerError that names the root cause."""
        child_faults.collect()
        try:
            yield
        except WorkerError:
            raise
        except Exception as error:
            missing_names.check_start()
            logger.error("vLLM failed to start", exc_info=error)
            raise explain_start_failure(root_cause(error, child_faults.causes())) from error
        missing_names.check_start()
        child_faults.forget()

    def configure(self, argv: Sequence[str]) -> None:
        set_ulimit()
        args = parse_arguments(argv)
        with (
            keeping_the_models_rope(args),
            inspecting_models_cheaply(),
            sizing_fusion_without_cuda(),
        ):
            engine_args = AsyncEngineArgs.from_cli_args(args)
            cli_args.propagate_flash_late_interaction(args, engine_args)
            config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
        check_tokenizer_of(config.model_config)
        if on_cpu():
            _encode_few_media_a_step(config)
        self._args, self._engine_args, self._config = args, engine_args, config

    async def launch(self, on_launch: Callable[[], None] | None = None) -> None:
        """Starts the engine's processes, and waits until they have loaded the model.

        With `on_launch`, the event loop runs on meanwhile, and calls it once the processes exist.
        """
        engine_args, config = self._engine_args, self._config
        loop = asyncio.get_running_loop()

        def launched() -> None:
            self.processes.seal()
            if on_launch:
                loop.call_soon_threadsafe(on_launch)

        def build() -> Any:
            with (
                spawning_if_need_be(),
                forking_the_engine(config, (_APP, _APP_STATE, _FRONT), launched),
            ):
                return GuardedEngine.from_vllm_config(
                    config,
                    usage_context=UsageContext.OPENAI_API_SERVER,
                    stat_loggers=[self._step_counter()],
                    enable_log_requests=engine_args.enable_log_requests,
                    aggregate_engine_logging=engine_args.aggregate_engine_logging,
                    disable_log_stats=engine_args.disable_log_stats,
                )

        self._llm = await _in_lasting_thread(build) if on_launch else build()
        self.processes.seal()
        await self._llm.reset_mm_cache()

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
        # vLLM's handler for engine errors tells its HTTP server to exit, and fails without one.
        api.state.server = SimpleNamespace(should_exit=False)
        front, app_state = importlib.import_module(_FRONT), importlib.import_module(_APP_STATE)
        with front.guarding_parsers():
            await app_state.init_app_state(self._llm, api.state, args, tasks)
        await self._lifespan.enter_async_context(api.router.lifespan_context(api))
        self.app = front.fit_front(api, self._llm, tasks, self._limits)
        self.adapters = EngineAdapters(self._llm, api.state)
        for name, path in self._own_adapters.items():
            await self.adapters.load(name, path)
        if self._guards_media:
            from vllm_worker.engine.patches.media_guard import install_media_guard

            install_media_guard()
        keep_cookies_apart()

    async def probe(self) -> None:
        """Checks the reply to the trial request that `build_app` sent."""
        await nan_watch.check_probe(self._llm, self._probe)

    def add_route(self, path: str, answer: Callable[[], Any]) -> None:
        self._api.add_api_route(path, answer, response_model=None)

    def parse_tool_calls(self, parser_name: str) -> None:
        from vllm_worker.engine.front.tool_calls import parse_tool_calls

        parse_tool_calls(self._api, parser_name)

    def _step_counter(self) -> type:
        engine = self

        class StepCounter(StatLoggerBase):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                pass

            def record(self, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
                engine.steps += 1
                engine._scheduler = scheduler_stats or engine._scheduler

            def log_engine_initialized(self) -> None:
                pass

        return StepCounter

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
    def routes(self) -> dict[str, frozenset[str]]:
        routes: dict[str, frozenset[str]] = {}
        for route in self._api.routes:
            if methods := getattr(route, "methods", None):
                routes[route.path] = routes.get(route.path, frozenset()) | methods
        return routes

    def load(self) -> dict[str, int]:
        # The scheduler's figures date from its last step, and an abort makes no step.
        waiting = min(self._scheduler.num_waiting_reqs if self._scheduler else 0, self.pending)
        return {"running": self.pending - waiting, "waiting": waiting}

    def last_words(self) -> str:
        causes = child_faults.causes()
        return mask_secrets(str(causes[0]))[:1000] if causes else "its process was killed."


def _encode_few_media_a_step(config: Any) -> None:
    """vLLM would encode dozens of pictures in a step, and reserves memory for that only on a GPU.

    It raises this budget to what the largest single item needs.
    """
    # A model with cross-attention sizes its cache by the same number.
    if not config.model_config.is_encoder_decoder:
        config.scheduler_config.max_num_encoder_input_tokens = 1


def _in_lasting_thread(work: Callable[[], Any]) -> "asyncio.Future[Any]":
    """The thread never ends: the engine dies with the thread that made it."""
    outcome: Future[Any] = Future()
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
    """Lend this node's devices to the head's engine, until a worker process ends."""
    from vllm.entrypoints.cli.serve import run_headless

    child_faults.collect()
    try:
        args = parse_arguments([*argv, "--headless"])
        args.api_server_count = 0
        with keeping_the_models_rope(args):
            run_headless(args)
    except WorkerError:
        raise
    except Exception as error:
        raise explain_start_failure(root_cause(error, child_faults.causes())) from error
