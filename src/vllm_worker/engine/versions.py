"""The vLLM releases that the seam is checked against, by `make rehearse` and `make check-vllm`."""

import logging

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError

logger = logging.getLogger(__name__)

TESTED = ((0, 32), (0, 33), (0, 34), (0, 35))


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def is_tested(version: str) -> bool:
    return _release(version) in TESTED


def unsupported(version: str, reason: str) -> WorkerError:
    tested = " to ".join(f"{major}.{minor}" for major, minor in (TESTED[0], TESTED[-1]))
    return WorkerError(
        Code.VLLM_UNSUPPORTED,
        f"vLLM {version} does not work with this worker: {reason}",
        f"Install vLLM {tested}, or build the image with that VLLM_VERSION.",
        Blame.DEPLOYMENT,
    )


def check_version(version: str) -> None:
    if _release(version) < TESTED[0]:
        raise unsupported(version, "it is too old.")
    if not is_tested(version):
        logger.warning(
            "vLLM %s is untested with this worker, so start-up shortcuts are off", version
        )
