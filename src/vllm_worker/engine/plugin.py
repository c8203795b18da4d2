"""The plugin that vLLM runs in each of its processes, which installs the worker's patches there.

A forked process inherits them from the worker's process. A spawned one has only this plugin.
"""

import functools
import logging
import multiprocessing

from vllm_worker.codes import Code
from vllm_worker.engine import child_faults, log_records
from vllm_worker.engine.patches import (
    adapter_guard,
    adapter_rows,
    grammar_warnings,
    media_cache,
    nan_flags,
    quick_start,
    sampler_kernels,
    tokenizer_label,
)
from vllm_worker.engine.versions import vllm_version
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.system import environment
from vllm_worker.system.processes import die_with_parent

# Set while an engine starts on weights that are still arriving: where, and from which process.
VIEW, DOWNLOADER = "_WORKER_ARRIVING_VIEW", "_WORKER_DOWNLOADER"

_NAME = "vllm_worker"  # of the entry point in pyproject.toml
_is_loaded = False


def expect_weights(view: str | None, downloader: str | None) -> None:
    environment.write({VIEW: view, DOWNLOADER: downloader})


def prepare_for_children() -> None:
    """Call this in the worker's process, before it starts an engine."""
    child_faults.collect()
    allowed = environment.shared("VLLM_PLUGINS")
    if allowed is not None and _NAME not in allowed.split(","):
        environment.write({"VLLM_PLUGINS": f"{allowed},{_NAME}" if allowed else _NAME})
    # vLLM loads its plugins once, and the owner's handler may have made it do so already.
    load()


def load() -> None:
    """The entry point."""
    global _is_loaded
    _is_loaded = True
    if not child_faults.is_collecting():  # a vLLM that this worker did not start
        return
    _install()
    if multiprocessing.parent_process() is not None:
        die_with_parent()


def require_loaded() -> None:
    """Our hooks call this in the engine's processes. vLLM itself starts without a plugin."""
    if not _is_loaded:
        error = WorkerError(
            Code.VLLM_UNSUPPORTED,
            f"vLLM {vllm_version()} did not load the plugin {_NAME} in a process of the engine, "
            "so the worker's guards are missing there.",
            "Install the worker as a package (`pip install`), on every node: vLLM finds the plugin "
            "by its entry point. If it is installed, the log says why it could not be loaded.",
            Blame.DEPLOYMENT,
        )
        child_faults.report(child_faults.Cause.of(error))
        raise error
    _install()  # a process that Ray has started does not have the variable that `load` goes by


@functools.cache
def _install() -> None:
    log_records.install()
    logging.getLogger("vllm.config.scheduler").addFilter(_is_not_about_our_scheduler)
    grammar_warnings.install()
    tokenizer_label.install()
    adapter_guard.install()
    adapter_rows.install()
    nan_flags.install()
    media_cache.install()
    quick_start.install()
    sampler_kernels.install()


def _is_not_about_our_scheduler(record: logging.LogRecord) -> bool:
    """vLLM warns that a custom scheduler may be slow. Ours extends the one that vLLM would use."""
    return "vllm_worker.engine.hooks.scheduler." not in record.getMessage()
