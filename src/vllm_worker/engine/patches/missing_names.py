"""Remembers which names of the table were not found, and refuses what depends on them."""

import logging
import platform
import sys

from vllm_worker.codes import Code
from vllm_worker.engine import child_faults
from vllm_worker.engine.device import installed_version
from vllm_worker.engine.patches.rows import Feature, Name, Patch, Purpose
from vllm_worker.engine.patches.table import PATCHES
from vllm_worker.engine.versions import INSTALL_TESTED, vllm_version
from vllm_worker.errors import Blame, WorkerError

logger = logging.getLogger(__name__)

_TOPIC = "missing name"
_NOT_IMPLEMENTED = 501
# For the id of each patch that could not be applied, the first of its names that was not found.
_missing: dict[str, Name] = {}


def note(patch: Patch, name: Name) -> None:
    """Records and logs that a name is missing. Raises if the start depends on the patch."""
    if patch.id not in _missing:
        _missing[patch.id] = name
        child_faults.tell_parent(_TOPIC, f"{patch.id} {name.path}")
        if patch.purpose is Purpose.SPEED:
            logger.warning("the speed patch %s is off: %s", patch.id, _describe(patch, name))
        elif patch.feature:
            logger.warning("jobs that use %s will fail: %s", patch.feature, _describe(patch, name))
    if _stops_the_start(patch):
        raise _start_refusal(patch, name)


def require(feature: Feature, blame: Blame = Blame.REQUEST) -> None:
    """Call this where a job begins to use a feature. It raises if a guard of that is missing."""
    for patch_id, name in _missing.items():
        patch = PATCHES[patch_id]
        if patch.feature is feature:
            message = f"This worker cannot serve {feature}: {_describe(patch, name)}"
            status = _NOT_IMPLEMENTED if blame is Blame.REQUEST else None
            raise WorkerError(Code.VLLM_UNSUPPORTED, message, _fix(name), blame, status)


def read_reports() -> None:
    """Takes over what the engine's processes have found missing."""
    for report in child_faults.told(_TOPIC):
        patch_id, path = report.split()
        _missing.setdefault(patch_id, Name(path))


def check_start() -> None:
    """Raises if any process lacks a name that the start depends on.

    `note` has raised already, but perhaps in another process, or in an import that vLLM may skip.
    """
    read_reports()
    for patch_id, name in _missing.items():
        if _stops_the_start(PATCHES[patch_id]):
            raise _start_refusal(PATCHES[patch_id], name)


def _stops_the_start(patch: Patch) -> bool:
    return patch.purpose is not Purpose.SPEED and patch.feature is None


def _start_refusal(patch: Patch, name: Name) -> WorkerError:
    return WorkerError(Code.VLLM_UNSUPPORTED, _describe(patch, name), _fix(name), Blame.DEPLOYMENT)


def _describe(patch: Patch, name: Name) -> str:
    return f"{_release_of(name.package)} has no {name}. The worker needs it to {patch.summary}."


def _release_of(package: str) -> str:
    if package == "vllm":
        return f"vLLM {vllm_version()}"
    if package in sys.stdlib_module_names:
        return f"Python {platform.python_version()}"
    return f"{package} {installed_version(package)}"


def _fix(name: Name) -> str:
    if name.package == "vllm":
        return INSTALL_TESTED
    return f"Install the version of {name.package} that the worker's image comes with."
