"""Pulls weights into the page cache while vLLM is being imported.

vLLM maps weight files and touches them piecemeal, which a network volume serves slowly.
"""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from vllm_worker.system.host_memory import memory_limit

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 16 * 2**20
_STRETCH_BYTES = 16 * _BLOCK_BYTES
_READERS = 4
# Left for vLLM itself. Reading past the limit would only evict what was read first.
_RESERVED_BYTES = 4 * 2**30


def spare_memory() -> int:
    return min(int(psutil.virtual_memory().available), memory_limit()) - _RESERVED_BYTES


def read_ahead(files: Sequence[Path], budget: int) -> int:
    """Returns the number of bytes read: none, unless all the files fit the budget."""
    started = time.monotonic()
    try:
        sizes = {file: file.stat().st_size for file in files}
        if not 0 < sum(sizes.values()) <= budget:
            return 0
        stretches = [(f, at) for f, size in sizes.items() for at in range(0, size, _STRETCH_BYTES)]
        with ThreadPoolExecutor(_READERS) as pool:
            total = sum(pool.map(lambda stretch: _read(*stretch), stretches))
    except OSError as error:
        logger.warning("read-ahead stopped: %s", error)
        return 0
    logger.info("read %.2f GB of weights ahead in %.1f s", total / 1e9, time.monotonic() - started)
    return total


def _read(file: Path, offset: int) -> int:
    block, total = bytearray(_BLOCK_BYTES), 0
    with file.open("rb", buffering=0) as source:
        source.seek(offset)
        while total < _STRETCH_BYTES and (count := source.readinto(block)):
            total += count
    return total
