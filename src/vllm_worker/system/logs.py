"""Sets up the worker's log: its format, the masking of secrets, and the quiet terminal."""

import json
import logging
import sys
import warnings
from contextvars import ContextVar

from vllm_worker.privacy.secrets import mask_secrets
from vllm_worker.system import environment

QUIET = "_WORKER_QUIET"
_SDK_LEVELS = {"WARNING": "WARN", "CRITICAL": "ERROR"}

logged_job_id: ContextVar[object] = ContextVar("logged_job_id", default=None)


class _Formatter(logging.Formatter):
    def __init__(self, *, for_runpod: bool) -> None:
        super().__init__("%(levelname)s %(asctime)s %(message)s", "%H:%M:%S")
        self._for_runpod = for_runpod

    def format(self, record: logging.LogRecord) -> str:
        job_id = logged_job_id.get()
        if not self._for_runpod or job_id is None:
            return mask_secrets(super().format(record))
        # The SDK's form, by which RunPod's console ties a line to its job.
        message = mask_secrets(logging.Formatter().format(record))
        level = _SDK_LEVELS.get(record.levelname, record.levelname)
        return json.dumps({"requestId": job_id, "message": message, "level": level})


def is_quiet() -> bool:
    """Whether to log little: true at a terminal, unless the owner has set a log level."""
    is_set = any(environment.shared(name) for name in ("LOG_LEVEL", "VLLM_LOGGING_LEVEL"))
    return bool(environment.shared(QUIET)) or (sys.stderr.isatty() and not is_set)


def quiet_the_libraries() -> dict[str, str]:
    """If quiet, has libraries log only errors. Returns variables that do so in child processes."""
    if not is_quiet():
        return {}
    warnings.simplefilter("ignore")
    for name in ("vllm", "torch.utils.cpp_extension"):  # these speak before they read a variable
        logging.getLogger(name).setLevel(logging.ERROR)
    levels = dict.fromkeys(("VLLM_LOGGING_LEVEL", "TORCH_CPP_LOG_LEVEL"), "ERROR")
    others = {"TRANSFORMERS_VERBOSITY": "error", "PYTHONWARNINGS": "ignore"}
    return {QUIET: "1", **levels, **others}


def configure_logging() -> None:
    """Send this package's log to stderr, which leaves stdout to results."""
    logger = logging.getLogger("vllm_worker")
    if logger.handlers:
        return
    handler = logging.StreamHandler(sys.stderr)
    for_runpod = bool(environment.shared("RUNPOD_ENDPOINT_ID")) and not sys.stderr.isatty()
    handler.setFormatter(_Formatter(for_runpod=for_runpod))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
