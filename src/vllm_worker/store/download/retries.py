"""How long a source's faults are waited out."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.download.source import Progress

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Short, as a copy on disk may do instead, and a source that is down must be told of soon.
LISTING_DELAYS: Sequence[float] = (0.5, 1, 3)
# A minute in all: the source has answered once, and gigabytes may be at stake.
TRANSFER_DELAYS: Sequence[float] = (0.5, 1, 2, 2, 3, 3, 4, 4, 5, 5, 10, 10, 10)
_LONGEST_ASKED_WAIT = 300  # the Hub counts requests in windows of five minutes
_MOST_ASKED_WAITS = 3


class RateLimited(WorkerError):
    retry_after = 0.0


def pause_or_raise(
    error: WorkerError, failures: int, delays: Sequence[float], progress: Progress
) -> None:
    asked = error.retry_after if isinstance(error, RateLimited) else 0
    if error.blame is not Blame.HOST or failures >= (_MOST_ASKED_WAITS if asked else len(delays)):
        raise error
    delay = max(delays[failures] * random.uniform(1, 1.3), min(asked, _LONGEST_ASKED_WAIT))
    logger.warning("%s Trying again in %.1f s.", error.message, delay)
    until = time.monotonic() + delay
    while (left := until - time.monotonic()) > 0:
        progress.cancelled.wait(min(left, 1))
        progress.advance()  # workers that wait for this one would be told the same


def retrying(attempt: Callable[[], T]) -> T:
    failures = 0
    while True:
        try:
            return attempt()
        except WorkerError as error:
            pause_or_raise(error, failures, LISTING_DELAYS, Progress())
            failures += 1
