"""The endpoint that `deploy` is to bring about, whether it creates one or updates one."""

from dataclasses import dataclass

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError


@dataclass(frozen=True, kw_only=True)
class EndpointSpec:
    """A value of None means RunPod's default, or what the existing endpoint has."""

    name: str
    image: str
    pools: list[str]
    gpu_count: int
    disk_gb: int
    env: dict[str, str]
    balances_load: bool
    concurrency: int
    workers: dict[str, int]  # only the limits that a flag names
    volume: str | None
    registry: str | None
    cuda: str  # the oldest CUDA version of a host that can run the image
    replaces_cuda: bool  # --cuda was given, so it also replaces a stricter limit


def invalid_option(message: str, hint: str) -> WorkerError:
    return WorkerError(Code.INVALID_SETTINGS, message, hint, Blame.DEPLOYMENT)
