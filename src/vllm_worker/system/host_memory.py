"""How much memory this container may use, and how the worker keeps its own use low."""

import asyncio
import contextlib
import ctypes
import gc
from pathlib import Path

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_RESERVED_BYTES = 4 * 2**30  # for vLLM itself
_WORTH_RELEASING_BYTES = 16 * 2**20
_TIDY_SECONDS = 2


def memory_limit() -> int:
    """The bytes that this container may use. The host usually has far more."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return int(min(limits))


def spare_memory() -> int:
    """The bytes that the page cache may take for weights. It is below 0 on a small host."""
    return min(int(psutil.virtual_memory().available), memory_limit()) - _RESERVED_BYTES


class Housekeeper:
    """Gives the host back what large jobs have left behind in this process.

    Only the garbage collector frees a refused job's input, which its exception refers to.
    And the C library keeps freed memory until it is asked to trim it.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._settled = self._resident()

    def tidy(self) -> None:
        if self._resident() > self._settled + _WORTH_RELEASING_BYTES:
            gc.collect()
            trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
            if trim:
                trim(0)
            self._settled = self._resident()
        self._settled = min(self._settled, self._resident())

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            self.tidy()

    def _resident(self) -> int:
        return int(self._process.memory_info().rss)
