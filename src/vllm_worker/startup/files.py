"""Gets the model and the start-up cache ready in a child process, while vLLM starts."""

import contextlib
import functools
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from vllm_worker.engine.device import Device
from vllm_worker.engine.prepare import BAKED_CACHE
from vllm_worker.facts import Facts
from vllm_worker.flag_names import FlagName
from vllm_worker.processes import process_mark
from vllm_worker.settings import Settings
from vllm_worker.startup.cache import StartupCache
from vllm_worker.startup.child import Child, Report
from vllm_worker.startup.model_files import Models, resolve_models
from vllm_worker.startup.pace import PaceWarning
from vllm_worker.startup.read_ahead import read_ahead, spare_memory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Files:
    models: Models
    cache_state: str
    cache_listing: frozenset[str]
    is_whole: bool  # false while the weights are arriving


class FilePreparation:
    def __init__(
        self, settings: Settings, facts: Facts, device: Device, cache: StartupCache, *, early: bool
    ) -> None:
        """With `early`, the files count as ready before the weights have come."""
        self._files: Files | None = None
        pace = PaceWarning(settings)
        prepare = functools.partial(_prepare, settings, facts, device, cache, pace, early)
        self._child = Child("prepares the model's files", prepare)
        self.downloader = process_mark(self._child.pid)

    def wait_until_sound(self) -> None:
        """Raises any fault that can be known without a long download."""
        self._files = self._child.receive()

    def latest(self, *, whole: bool = False) -> Files:
        """Waits until the engine can start, or with `whole` for every file. Raises any fault."""
        files = self._files
        while files is None or not (files.is_whole or not (whole or self._child.has_news())):
            files = self._child.receive() or files
        self._files = files
        return files

    def stop(self) -> None:
        self._child.stop()


def _prepare(
    settings: Settings,
    facts: Facts,
    device: Device,
    cache: StartupCache,
    pace: PaceWarning,
    early: bool,
    report: Report,
) -> None:
    def ready(models: Models, is_whole: bool) -> tuple[str, frozenset[str]]:
        state = cache.restore(models.identity)
        logger.info("start-up cache: %s", state)
        with contextlib.suppress(OSError):  # it only saves time
            cache.seed(BAKED_CACHE)
        report(Files(models, state, listing := cache.listing(), is_whole))
        return state, listing

    with ThreadPoolExecutor(1) as side:
        restoring: list[Future[tuple[str, frozenset[str]]]] = []
        models = resolve_models(
            settings,
            facts,
            lambda: report(None),
            gpus=device.gpus,
            on_pace=pace,
            on_arriving=(lambda m: restoring.append(side.submit(ready, m, False)))
            if early
            else None,
        )
        if restoring:
            report(Files(models, *restoring[0].result(), is_whole=True))
            return
        report(None)
        # Each of several nodes loads only its own part of the weights.
        budget = 0 if settings.flags.get(FlagName.NNODES, 1) > 1 else spare_memory()
        side.submit(read_ahead, models.weight_files, budget)
        ready(models, is_whole=True)
