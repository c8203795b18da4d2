"""Gets the model and the start-up cache ready in a child process, while vLLM is imported."""

import contextlib
import functools
import logging
import threading
from dataclasses import dataclass

from vllm_worker.engine.device import Device
from vllm_worker.engine.prepare import BAKED_CACHE
from vllm_worker.facts import Facts
from vllm_worker.flag_names import FlagName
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


class FilePreparation:
    def __init__(
        self, settings: Settings, facts: Facts, device: Device, cache: StartupCache
    ) -> None:
        self._files: Files | None = None
        prepare = functools.partial(_prepare, settings, facts, device, cache, PaceWarning(settings))
        self._child = Child("prepares the model's files", prepare)

    def wait_until_sound(self) -> None:
        """Raises any fault that can be known without a long download."""
        self._files = self._child.receive()

    def result(self) -> Files:
        while self._files is None:
            self._files = self._child.receive()
        return self._files

    def stop(self) -> None:
        self._child.stop()


def _prepare(
    settings: Settings,
    facts: Facts,
    device: Device,
    cache: StartupCache,
    pace: PaceWarning,
    report: Report,
) -> None:
    models = resolve_models(settings, facts, lambda: report(None), gpus=device.gpus, on_pace=pace)
    report(None)
    # Each of several nodes loads only its own part of the weights.
    shares_weights = settings.flags.get(FlagName.NNODES, 1) > 1
    budget = 0 if shares_weights else spare_memory()
    reader = threading.Thread(target=read_ahead, args=(models.weight_files, budget))
    reader.start()
    state = cache.restore(models.identity)
    logger.info("start-up cache: %s", state)
    with contextlib.suppress(OSError):  # it only saves time
        cache.seed(BAKED_CACHE)
    report(Files(models, state, cache.listing()))
    reader.join()
