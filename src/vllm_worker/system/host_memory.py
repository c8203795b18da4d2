"""How much memory this container may use, and how the worker keeps its own use low."""

import asyncio
import contextlib
import ctypes
import gc
from pathlib import Path

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_WORTH_RELEASING_BYTES = 16 * 2**20
_TIDY_SECONDS = 2


def memory_limit() -> int:
    """The host usually has far more than this."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return int(min(limits))


class Housekeeper:
    """Gives the host back what large jobs have left behind in this process.

    A refused job's input lies in a cycle with its exception, and the C library keeps freed memory.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._settled = self._resident()

    def tidy(self) -> None:
        if self._resident() > self._settled + _WORTH_RELEASING_BYTES:
            gc.collect()
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
                trim(0)
            self._settled = self._resident()
        self._settled = min(self._settled, self._resident())

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            self.tidy()

    def _resident(self) -> int:
        return int(self._process.memory_info().rss)
