"""Tries a failed request to the Hub or a bucket again, after a pause."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.download.source import Progress

logger = logging.getLogger(__name__)
T = TypeVar("T")

# These are short, because a copy on disk may do instead, and because the owner should learn soon
# that the source is down.
LISTING_DELAYS: Sequence[float] = (0.5, 1, 3)
# These add up to a minute, because the source has answered before and gigabytes may be at stake.
TRANSFER_DELAYS: Sequence[float] = (0.5, 1, 2, 2, 3, 3, 4, 4, 5, 5, 10, 10, 10)
_LONGEST_ASKED_WAIT = 300  # the Hub counts requests in windows of five minutes
_MOST_ASKED_WAITS = 3


class RateLimited(WorkerError):
    """The Hub answered 429. `retry_after` is the number of seconds that it asked us to wait."""

    retry_after = 0.0


def pause_or_raise(
    error: WorkerError, failures: int, delays: Sequence[float], progress: Progress
) -> None:
    """Waits before the next attempt, or raises `error` if no delay is left.

    `failures` counts the failed attempts before this one.
    """
    asked = error.retry_after if isinstance(error, RateLimited) else 0
    if failures >= (_MOST_ASKED_WAITS if asked else len(delays)):
        raise error
    delay = max(delays[failures] * random.uniform(1, 1.3), min(asked, _LONGEST_ASKED_WAIT))
    logger.warning("%s Trying again in %.1f s.", error.message, delay)
    until = time.monotonic() + delay
    while (left := until - time.monotonic()) > 0:
        progress.cancelled.wait(min(left, 1))
        # This keeps our lease alive. A worker that took over would have to wait just as long.
        progress.advance()


def is_temporary(error: WorkerError) -> bool:
    return error.blame is Blame.HOST


def retrying(
    attempt: Callable[[], T],
    delays: Sequence[float] | None = None,
    should_retry: Callable[[WorkerError], bool] = is_temporary,
) -> T:
    """Calls `attempt`, and calls it again after each of the `delays` while it fails.

    The delays are LISTING_DELAYS unless others are given. The last error is raised.
    """
    failures = 0
    while True:
        try:
            return attempt()
        except WorkerError as error:
            if not should_retry(error):
                raise
            pause_or_raise(
                error, failures, LISTING_DELAYS if delays is None else delays, Progress()
            )
            failures += 1
