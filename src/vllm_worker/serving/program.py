"""What the owner gave `vllm_worker.start`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_worker.errors import WorkerError


@dataclass(frozen=True, kw_only=True)
class Program:
    handler: Callable[[Any], Any]
    is_stock: bool
    on_start: Callable[[], Any] | None = None
    refresh_worker: bool = False
    fault: WorkerError | None = None  # why the owner's file cannot be used
