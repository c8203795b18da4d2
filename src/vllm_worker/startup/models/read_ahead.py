"""Pulls the first weights into the page cache while vLLM is being imported.

If they do not all fit, engine/hooks/large_weights.py reads the rest while they are loaded.
"""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from vllm_worker.store.download.transfer import loading_order
from vllm_worker.system.read_window import ReadWindow, Span

logger = logging.getLogger(__name__)


def read_ahead(files: Sequence[Path], budget: int) -> int:
    """Reads up to `budget` bytes, in the order in which vLLM loads them. Returns how many."""
    started = time.monotonic()
    in_order = sorted(map(str, files), key=loading_order)
    try:
        spans = [Span(path, 0, Path(path).stat().st_size) for path in in_order]
    except OSError as error:
        logger.warning("read-ahead stopped: %s", error)
        return 0
    total = min(budget, sum(span.size for span in spans))
    if total <= 0:
        return 0
    with ReadWindow(spans, total) as window:
        window.move_to(0, 0)
        window.wait()
    logger.info("read %.2f GB of weights ahead in %.1f s", total / 1e9, time.monotonic() - started)
    return total
