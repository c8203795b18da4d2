"""Warns of a download that will outlast the time that start-up is given."""

import logging
import math
import time

from vllm_worker.settings import Settings
from vllm_worker.system.processes import process_age

logger = logging.getLogger(__name__)


class PaceWarning:
    """Made in the worker's own process, whose age is what the timeouts count."""

    def __init__(self, settings: Settings) -> None:
        self._born = time.monotonic() - process_age()
        self._timeouts = {"VLLM_STARTUP_TIMEOUT": (settings.startup_timeout, "the worker gives up")}
        if settings.on_platform:
            outcome = "RunPod marks the worker unhealthy"
            self._timeouts["RUNPOD_INIT_TIMEOUT"] = (settings.init_timeout, outcome)

    def __call__(self, seconds_left: float) -> None:
        end = time.monotonic() - self._born + seconds_left
        for variable, (limit, outcome) in list(self._timeouts.items()):
            if end > limit:
                del self._timeouts[variable]
                logger.warning(
                    "At this pace the download ends %.0f s after the start, and at %g s %s."
                    " Set %s=%d or more, or fill a volume first with `vllm-worker fetch`.",
                    *(end, limit, outcome, variable, _with_time_to_load(end)),
                )


def _with_time_to_load(download_seconds: float) -> int:
    return 60 * math.ceil((1.5 * download_seconds + 300) / 60)
