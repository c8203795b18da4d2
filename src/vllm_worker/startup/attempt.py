"""One attempt at a start. `_run` lists its steps in order, under the names that the log gives them.

To add a step, write a method that takes the values it needs, and call it in its phase.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_worker.codes import Code
from vllm_worker.engine.defaults import graphs_for
from vllm_worker.engine.device import Device, find_device
from vllm_worker.engine.plugin import expect_weights
from vllm_worker.engine.versions import is_tested
from vllm_worker.engine.vllm_import import import_vllm
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.serving.worker import Worker
from vllm_worker.settings import Settings, to_argv
from vllm_worker.startup.assembly import assemble_worker
from vllm_worker.startup.cluster import Cluster
from vllm_worker.startup.compile_cache.cache import StartupCache
from vllm_worker.startup.compile_cache.choice import choose_cache
from vllm_worker.startup.compiling import choose_compiling
from vllm_worker.startup.engine_flags import engine_flags
from vllm_worker.startup.fitness import FitnessCheck
from vllm_worker.startup.library_environment import prepare_for_engine, prepare_for_store
from vllm_worker.startup.models.model_files import places_for, warn_if_moved
from vllm_worker.startup.models.preparation import FilePreparation, Files
from vllm_worker.startup.on_start import OnStart
from vllm_worker.startup.parsers import ParserChoice, subject_of
from vllm_worker.startup.phases import Phases
from vllm_worker.startup.recovery import Launch, Recovery
from vllm_worker.system.processes import NewProcesses
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName

if TYPE_CHECKING:
    from vllm_worker.engine.async_engine import Engine

logger = logging.getLogger(__name__)


@dataclass
class StartAttempt:
    settings: Settings
    facts: Facts
    jobs_at_once: int | None  # None if nothing bounds them
    # These outlive the attempt, and remember what earlier ones did.
    phases: Phases
    recovery: Recovery
    fitness: FitnessCheck
    on_start: OnStart | None

    def __post_init__(self) -> None:
        self._cluster = Cluster(self.settings.flags)
        self._children = NewProcesses()
        self._needs_graphs = False

    async def run(self) -> Worker:
        """A failed attempt tells the other nodes, and leaves no process behind."""
        try:
            return await self._run()
        except BaseException as error:
            stopped = WorkerError(Code.NODE_LOST, "Its start was stopped.", "", Blame.HOST)
            self._cluster.give_up(error if isinstance(error, WorkerError) else stopped)
            self._children.kill()
            raise

    async def _run(self) -> Worker:
        settings, facts, phase = self.settings, self.facts, self.phases.phase
        with phase("check"):
            prepare_for_store(settings, places_for(settings))
            device = find_device(settings.variables)
            cache = choose_cache(settings, facts, device)
            preparation = self._check_model(device, cache)
        with phase("import"):
            prepare_for_engine(settings, device, cache)
            self.fitness.begin()
            logger.info("importing vLLM %s", facts.vllm_version)
            import_vllm(facts.vllm_version)
        with phase("wait"):
            await self.fitness.wait()
            files = preparation.latest()
            flags = engine_flags(settings, files.models, self.jobs_at_once)
            self._cluster.agree_on(files.models.identity, str(files.models.flags[FlagName.MODEL]))
        if not self._cluster.is_head:
            self._cluster.follow(to_argv(flags, facts))  # it never returns

        parsers = ParserChoice(settings, subject_of(flags, files.models.config), cache, facts)
        flags = self._with_savings(flags, files, device, cache) | parsers.reasoning_flags()
        flags |= self._compiling_flags(flags, files, device)
        try:
            view = None if files.is_whole else str(flags[FlagName.MODEL])
            expect_weights(view, preparation.downloader)
            engine = await self._start_engine(flags, files)
            with phase("hash"):
                files = preparation.audited()
        except WorkerError:
            self.recovery.check_files(preparation.raise_any_fault)
            raise
        self.recovery.note_success()
        preparation.stop()
        chosen = parsers.finish()
        self._report(engine, files, cache)
        return assemble_worker(
            settings, facts, flags, files, engine, self._cluster, self.phases, chosen
        )

    async def _start_engine(self, flags: Mapping[str, object], files: Files) -> "Engine":
        phase = self.phases.phase
        argv = to_argv({**flags, **graphs_for(flags, self.settings.flags)}, self.facts)
        engine = _new_engine(self.settings, files)
        logger.info("loading %s into the engine", self.settings.model)
        with self._cluster.watching_nodes(engine.processes), engine.starting():
            with phase("configure"):
                engine.configure(argv)
            with phase("engine"):
                await engine.launch(self._begin_on_start if self.on_start else None)
                if self._needs_graphs:
                    await engine.require_graphs()
            with phase("app"):
                await engine.build_app()
            with phase("probe"):
                await engine.probe()
        return engine

    def _check_model(self, device: Device, cache: StartupCache) -> FilePreparation:
        """Raises the faults that show at once. Downloads and hashing go on in a child process."""
        early = self.recovery.may_start_early and _can_start_early(self.settings, self.facts)
        preparation = FilePreparation(self.settings, self.facts, device, cache, early=early)
        preparation.wait_until_sound()
        return preparation

    def _with_savings(
        self, flags: dict[str, object], files: Files, device: Device, cache: StartupCache
    ) -> dict[str, object]:
        """The flags, lowered as far as earlier attempts found it necessary to fit in memory."""
        launch = Launch(
            flags=flags,
            chosen=self.settings.flags,
            gpu_bytes=[gpu.total_bytes for gpu in device.gpus],
            model_identity=files.models.identity,
            cache=cache,
            cache_state=files.cache_state,
            inputs=files.inputs,
            is_early=not files.is_whole,
        )
        return self.recovery.flags_for(launch)

    def _compiling_flags(
        self, flags: Mapping[str, object], files: Files, device: Device
    ) -> dict[str, object]:
        if device.is_cpu and self.settings.torch_compile:
            logger.warning("TORCH_COMPILE is for GPUs. On a CPU, set ENFORCE_EAGER=false.")
        if device.is_cpu or flags.get(FlagName.ENFORCE_EAGER):
            return {}
        compiling = choose_compiling(
            self.settings,
            flags,
            files.models.config,
            has_archive_store=files.has_archive_store,
            has_failed_without=self.recovery.has_failed_uncompiled,
        )
        self._needs_graphs = compiling.is_our_choice and not compiling.is_on
        if self._needs_graphs:
            self.recovery.note_uncompiled()
        return compiling.flags(flags)

    def _begin_on_start(self) -> None:
        assert self.on_start
        self._children.seal()  # processes that the user's code starts are not ours to kill
        self.on_start.begin()

    def _report(self, engine: "Engine", files: Files, cache: StartupCache) -> None:
        """Tells the log and later workers what this start found. No job waits for it."""
        if FlagName.MAX_MODEL_LEN not in self.settings.flags:
            logger.info("context length: %d tokens, the most that fits", engine.context_length)
        _in_background(lambda: cache.publish(files.models.identity, files.cache_listing))
        _in_background(lambda: warn_if_moved(files.models, self.settings))


def _new_engine(settings: Settings, files: Files) -> "Engine":
    from vllm_worker.engine.async_engine import Engine

    names, adapter = settings.flags[FlagName.SERVED_MODEL_NAME], files.models.own_adapter
    return Engine(
        guards_media=not settings.allow_private_media_urls,
        own_adapters=dict.fromkeys(names, adapter) if adapter else {},
        limits=settings.limits,
    )


def _can_start_early(settings: Settings, facts: Facts) -> bool:
    """The loader that waits must reach every process that loads, and all on this machine."""
    flags = settings.flags
    return (
        is_tested(facts.vllm_version)
        and flags.get(FlagName.NNODES, 1) == 1
        and flags.get(FlagName.DISTRIBUTED_EXECUTOR_BACKEND) != "ray"
        and flags.get(FlagName.DATA_PARALLEL_BACKEND) != "ray"
    )


def _in_background(work: Callable[[], object]) -> None:
    threading.Thread(target=work, daemon=True).start()
