"""What the owner gave `vllm_worker.start`."""

from collections.abc import Callable
from dataclasses import dataclass

from vllm_worker.errors import WorkerError

Handler = Callable[..., object]


@dataclass(frozen=True, kw_only=True)
class Program:
    handler: Handler | None = None  # None stands for the stock handler
    on_start: Callable[[], object] | None = None
    refresh_worker: bool = False
    status_routes: bool = True
    fault: WorkerError | None = None  # why the owner's file cannot be used
