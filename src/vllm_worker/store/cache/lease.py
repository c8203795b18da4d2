"""A lease: a small file that tells other workers "I am fetching this", so that they wait.

Where a rename is atomic, a lease only saves work, and correctness does not depend on it. File locks
are not used, because they are unreliable across hosts and a frozen worker would hold one forever.
Instead, the holder rewrites the lease while it makes progress, and a waiting worker takes over when
the lease stops changing.
"""

import contextlib
import json
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

from vllm_worker.system.disk import read_text, remove, write_atomically
from vllm_worker.system.processes import has_ended, process_mark

logger = logging.getLogger(__name__)

STALE_AFTER = 30.0
_POLL = 0.1
_SLOWEST_POLL = 2.0  # some volumes bill each request
_LOG_EVERY = 10
_FORMAT_VERSION = 1


def _field(note: str | None, name: str) -> object:
    try:
        return json.loads(note or "")[name]
    except (ValueError, LookupError, TypeError):
        return None


class Lease:
    def __init__(self, path: Path, subject: str) -> None:
        self._path = path
        self._subject = subject
        self._owner = os.urandom(8).hex()
        self._steps: int | None = None

    def acquire(
        self, done: Callable[[], bool], on_pace: Callable[[float], None] = lambda _: None
    ) -> None:
        """Waits until this worker holds the lease, or until `done` returns True.

        It also returns if the lease cannot be written. While it waits, `on_pace` is given the
        holder's estimate of the seconds left.
        """
        seen, next_log = None, 0.0
        began = changed_at = time.monotonic()
        with contextlib.suppress(OSError):
            while not done() and not self._create():
                note, now = read_text(self._path), time.monotonic()
                if note != seen:
                    seen, changed_at = note, now
                is_gone = has_ended(str(_field(note, "process")))
                if is_gone or now - changed_at > STALE_AFTER or self._long_abandoned():
                    if self._take_over():
                        return
                    changed_at = time.monotonic()
                elif now >= next_log:
                    status = _field(note, "status") or "starting"
                    logger.info("Waiting for another worker to fetch %s: %s", self._subject, status)
                    seconds_left = _field(note, "seconds_left")
                    if isinstance(seconds_left, int | float):
                        on_pace(seconds_left)
                    next_log = now + _LOG_EVERY
                time.sleep(min(max(_POLL, (now - began) / 5), _SLOWEST_POLL))

    def renew(self, steps: int, status: str, seconds_left: float | None = None) -> None:
        """Rewrites the lease if `steps` has changed."""
        # The estimate changes during a stall too. The file must not, or others would never take
        # over.
        if steps != self._steps and self._is_ours():
            self._steps = steps
            with contextlib.suppress(OSError):
                write_atomically(self._path, self._note(steps, status, seconds_left))

    def release(self) -> None:
        if self._is_ours():
            remove(self._path)

    def _note(self, steps: int = 0, status: str = "", seconds_left: float | None = None) -> str:
        note = {
            "owner": self._owner,
            "process": process_mark(),
            "steps": steps,
            "status": status,
            "seconds_left": seconds_left and round(seconds_left),
        }
        return json.dumps({"format_version": _FORMAT_VERSION, **note})

    def _is_ours(self) -> bool:
        return _field(read_text(self._path), "owner") == self._owner

    def _create(self) -> bool:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self._path.open("x") as file:
                file.write(self._note())
        except FileExistsError:
            return False
        except OSError:
            remove(self._path)  # a full disk leaves an empty file, which others would wait for
            raise
        return True

    def _long_abandoned(self) -> bool:
        # The margin is wide because clocks differ between hosts. A wrong guess costs one more
        # download.
        try:
            return time.time() - self._path.stat().st_mtime > 10 * STALE_AFTER
        except FileNotFoundError:
            return False

    def _take_over(self) -> bool:
        write_atomically(self._path, self._note())
        time.sleep(3 * _POLL)  # if several workers take over at once, the last writer wins
        won = self._is_ours()
        if won:
            logger.warning("The worker that was fetching %s stopped; taking over.", self._subject)
        return won
