"""The one loop in which the client waits for something to happen on RunPod."""

import time
from collections.abc import Iterator


def polls(timeout: float, pause: float) -> Iterator[float]:
    """Yields the seconds waited so far: at once, and then after each pause until the timeout."""
    started = time.monotonic()
    waited = 0.0
    while waited < timeout:
        yield waited
        time.sleep(pause)
        waited = time.monotonic() - started
