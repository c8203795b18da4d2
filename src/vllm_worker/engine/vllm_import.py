"""Imports vLLM, once, as quickly as it can be done."""

import importlib
import logging

from vllm_worker.engine.child_faults import Cause
from vllm_worker.engine.faults import explain_start_failure
from vllm_worker.engine.log_records import keep_the_root_logger
from vllm_worker.engine.patches import missing_names, quick_start, sampler_kernels, tokenizer_label
from vllm_worker.engine.patches.transformers_index import use_index
from vllm_worker.engine.prepare import BAKED
from vllm_worker.engine.versions import is_tested, unsupported
from vllm_worker.errors import WorkerError

logger = logging.getLogger(__name__)

_failures: list[WorkerError] = []


def import_vllm(version: str) -> None:
    # A failed import leaves operators registered with torch. A second one would fail on those, and
    # hide the real cause.
    if _failures:
        raise _failures[0]
    try:
        _import(version)
    except WorkerError as error:
        _failures.append(error)
        raise


def _import(version: str) -> None:
    use_index(BAKED)
    keep_the_root_logger()
    tokenizer_label.install()
    quick_start.install()
    sampler_kernels.install()
    try:
        with quick_start.importing_without_collections():
            from vllm_worker.engine.front.request_limits import raise_request_limits

            raise_request_limits()
            importlib.import_module("vllm_worker.engine.async_engine")
    except WorkerError:
        raise
    except Exception as error:
        missing_names.check_start()
        logger.error("vLLM could not be imported", exc_info=error)
        if isinstance(error, ImportError) and not is_tested(version):
            raise unsupported(version, str(error)) from error
        raise explain_start_failure(Cause.of(error)) from error
