"""One try at a start, in the boot order: model files, vLLM's import, the engine, the worker."""

import logging
import threading
from collections.abc import Callable

from vllm_worker.codes import Code
from vllm_worker.engine.defaults import graphs_for
from vllm_worker.engine.device import find_device
from vllm_worker.engine.plugin import expect_weights
from vllm_worker.engine.versions import is_tested
from vllm_worker.engine.vllm_import import import_vllm
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.serving.worker import Worker
from vllm_worker.settings import Settings, to_argv
from vllm_worker.startup.assembly import assemble_worker
from vllm_worker.startup.cluster import Cluster
from vllm_worker.startup.compile_cache.choice import choose_cache
from vllm_worker.startup.engine_flags import engine_flags
from vllm_worker.startup.fitness import FitnessCheck
from vllm_worker.startup.library_environment import prepare_for_engine, prepare_for_store
from vllm_worker.startup.models.model_files import places_for, warn_if_moved
from vllm_worker.startup.models.preparation import FilePreparation
from vllm_worker.startup.parsers import ParserChoice, subject_of
from vllm_worker.startup.phases import Phases
from vllm_worker.startup.recovery import Launch, Recovery
from vllm_worker.system.processes import NewProcesses
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName

logger = logging.getLogger(__name__)


class StartAttempt:
    def __init__(
        self, phases: Phases, recovery: Recovery, *, checks_host: bool, serves_http: bool
    ) -> None:
        self._phases, self._recovery = phases, recovery
        self._checks_host, self._serves_http = checks_host, serves_http

    async def run(
        self, settings: Settings, facts: Facts, on_launch: Callable[[], None] | None
    ) -> Worker:
        """`on_launch` is called once the engine's processes exist. A failure leaves none."""
        cluster, processes = Cluster(settings.flags), NewProcesses()

        def launched() -> None:
            processes.seal()
            if on_launch:
                on_launch()

        try:
            return await self._run(settings, facts, cluster, launched if on_launch else None)
        except BaseException as error:
            stopped = WorkerError(Code.NODE_LOST, "Its start was stopped.", "", Blame.HOST)
            cluster.give_up(error if isinstance(error, WorkerError) else stopped)
            processes.kill()
            raise

    async def _run(
        self,
        settings: Settings,
        facts: Facts,
        cluster: Cluster,
        on_launch: Callable[[], None] | None,
    ) -> Worker:
        phases = self._phases
        prepare_for_store(settings, places_for(settings))
        device = find_device(settings.variables)
        cache = choose_cache(settings, facts, device)
        early = self._recovery.may_start_early and _can_start_early(settings, facts)
        preparation = FilePreparation(settings, facts, device, cache, early=early)
        preparation.wait_until_sound()
        phases.done("check")

        prepare_for_engine(settings, device, cache)
        fitness = FitnessCheck() if self._checks_host else None
        logger.info("importing vLLM %s", facts.vllm_version)
        import_vllm(facts.vllm_version)
        from vllm_worker.engine.async_engine import Engine

        phases.done("import")

        if fitness:
            await fitness.wait()
            self._checks_host = False  # a later fork could not check: vLLM may open CUDA here
        files = preparation.latest()
        # Nothing bounds the requests of HTTP mode, unless the owner has said how many to expect.
        bounded = not self._serves_http or "max_concurrency" in settings.sources
        flags = engine_flags(settings, files.models, settings.max_concurrency if bounded else None)
        cluster.agree_on(files.models.identity, str(files.models.flags[FlagName.MODEL]))
        phases.done("wait")

        if not cluster.is_head:
            cluster.follow(to_argv(flags, facts))
        choice = ParserChoice(settings, subject_of(flags, files.models.config), cache, facts)
        launch = Launch(
            flags=flags,
            chosen=settings.flags,
            gpu_bytes=[gpu.total_bytes for gpu in device.gpus],
            model_identity=files.models.identity,
            cache=cache,
            cache_state=files.cache_state,
            inputs=files.inputs,
            is_early=not files.is_whole,
        )
        flags = self._recovery.flags_for(launch) | choice.reasoning_flags()
        argv = to_argv(flags | graphs_for(flags, settings.flags), facts)
        names, own = settings.flags[FlagName.SERVED_MODEL_NAME], files.models.own_adapter
        engine = Engine(
            guards_media=not settings.allow_private_media_urls,
            own_adapters=dict.fromkeys(names, own) if own else {},
            limits=settings.limits,
        )
        view = None if files.is_whole else str(flags[FlagName.MODEL])
        logger.info("loading %s into the engine", settings.model)
        try:
            expect_weights(view, preparation.downloader)
            with cluster.watching_nodes(engine.processes), engine.starting():
                engine.configure(argv)
                phases.done("configure")
                await engine.launch(on_launch)
                phases.done("engine")
                await engine.build_app()
                phases.done("app")
                await engine.probe()
                phases.done("probe")
            files = preparation.audited()
            phases.done("hash")
        except WorkerError:
            self._recovery.check_files(preparation.raise_any_fault)
            raise
        self._recovery.note_success()
        preparation.stop()
        parsers = choice.finish()
        if FlagName.MAX_MODEL_LEN not in settings.flags:
            logger.info("context length: %d tokens, the most that fits", engine.context_length)

        _in_background(lambda: cache.publish(files.models.identity, files.cache_listing))
        _in_background(lambda: warn_if_moved(files.models, settings))
        return assemble_worker(settings, facts, flags, files, engine, cluster, phases, parsers)


def _can_start_early(settings: Settings, facts: Facts) -> bool:
    """The loader that waits must reach every process that loads, and all on this machine."""
    flags = settings.flags
    return (
        is_tested(facts.vllm_version)
        and flags.get(FlagName.NNODES, 1) == 1
        and flags.get(FlagName.DISTRIBUTED_EXECUTOR_BACKEND) != "ray"
        and flags.get(FlagName.DATA_PARALLEL_BACKEND) != "ray"
        and "vllm_worker" in settings.variables.get("VLLM_PLUGINS", "vllm_worker")
    )


def _in_background(work: Callable[[], object]) -> None:
    threading.Thread(target=work, daemon=True).start()
