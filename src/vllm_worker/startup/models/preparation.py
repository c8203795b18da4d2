"""Gets the model and the start-up cache ready in a child process, while vLLM starts."""

import contextlib
import functools
import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

from vllm_worker.engine.device import Device
from vllm_worker.engine.prepare import baked_caches
from vllm_worker.errors import WorkerError
from vllm_worker.settings import Settings
from vllm_worker.startup.compile_cache.cache import StartupCache
from vllm_worker.startup.models.download_pace import PaceWarning
from vllm_worker.startup.models.file_state import Inputs, inputs_of
from vllm_worker.startup.models.model_files import Models, gather_models, resolve_models
from vllm_worker.startup.models.read_ahead import read_ahead
from vllm_worker.store.audit import Audit, check_unchanged
from vllm_worker.system.child_process import Child, Report
from vllm_worker.system.host_memory import spare_memory
from vllm_worker.system.processes import process_mark
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Files:
    models: Models
    inputs: Inputs
    cache_state: str
    cache_listing: frozenset[str]
    has_archive_store: bool
    is_whole: bool  # false while the weights are arriving
    is_audited: bool  # false until the files that were on disk have been hashed


class FilePreparation:
    def __init__(
        self, settings: Settings, facts: Facts, device: Device, cache: StartupCache, *, early: bool
    ) -> None:
        """With `early`, the files count as ready before the weights have come."""
        self._files: Files | None = None
        self._fault: WorkerError | None = None
        pace = PaceWarning(settings)
        prepare = functools.partial(_prepare, settings, facts, device, cache, pace, early)
        self._child = Child("prepares the model's files", prepare)
        self.downloader = process_mark(self._child.pid)

    def wait_until_sound(self) -> None:
        """Raises any fault that can be known without a long download."""
        self._receive()

    def latest(self) -> Files:
        """Waits until the engine can start. Raises any fault that is known by then."""
        while self._files is None or (not self._files.is_audited and self._has_news()):
            self._receive()
        return self._files

    def audited(self) -> Files:
        """Once the engine has read them: waits until every file is known to have been right."""
        while self._files is None or not self._files.is_audited:
            self._receive()
        check_unchanged(self._files.models.sightings)
        return self._files

    def raise_any_fault(self) -> None:
        """For an engine that failed, which changed bytes can cause. It waits for no download."""
        if self.latest().is_whole:
            self.audited()

    def stop(self) -> None:
        self._child.stop()

    def _has_news(self) -> bool:
        return self._fault is not None or self._child.has_news()

    def _receive(self) -> None:
        if self._fault:  # the child tells it only once
            raise self._fault
        try:
            self._files = self._child.receive() or self._files
        except WorkerError as error:
            self._fault = error
            raise


def _prepare(
    settings: Settings,
    facts: Facts,
    device: Device,
    cache: StartupCache,
    pace: PaceWarning,
    early: bool,
    report: Report[Files | None],
) -> None:
    def ready(models: Models, *, is_whole: bool, is_audited: bool = False) -> Files:
        state = cache.restore(models.identity)
        logger.info("start-up cache: %s", state)
        with contextlib.suppress(OSError):  # it only saves time
            cache.seed(baked_caches(device))
        inputs = inputs_of(settings.flags, models.folders)
        is_kept = cache.outlasts_this_worker(models.identity)
        files = Files(models, inputs, state, cache.listing(), is_kept, is_whole, is_audited)
        report(files)
        return files

    def sound() -> None:
        report(None)

    if settings.flags.get(FlagName.NNODES, 1) > 1:
        # Nodes cannot start again one by one, so each has its verdict before they meet.
        # Nor is anything read ahead, as each loads only its own part of the weights.
        models = resolve_models(
            settings, facts, sound, gpus=device.gpus, on_pace=pace, on_hashing=sound
        )
        ready(models, is_whole=True, is_audited=True)
        return

    side = ThreadPoolExecutor(2)
    restoring: list[Future[Files]] = []

    def on_arriving(models: Models) -> None:
        restoring.append(side.submit(ready, models, is_whole=False))

    try:
        models, prepared = gather_models(
            settings,
            facts,
            sound,
            gpus=device.gpus,
            on_pace=pace,
            on_arriving=on_arriving if early else None,
        )
    finally:
        wait(restoring)  # two threads must not write to the pipe at once
    sound()
    audit, memory = Audit(prepared), spare_memory()
    hashing = side.submit(audit.run, memory)
    if restoring:
        inputs = inputs_of(settings.flags, models.folders)
        files = replace(restoring[0].result(), models=models, inputs=inputs, is_whole=True)
        report(files)
    else:
        # Hashing is the read-ahead of the files that it reads.
        unread = audit.unread
        others = [file for file in models.weight_files if file.resolve() not in unread]
        side.submit(read_ahead, others, memory - sum(unread.values()))
        files = ready(models, is_whole=True)
    hashing.result()
    report(replace(files, is_audited=True))
    side.shutdown()
