"""Fetches a list of files into one destination, which other workers may be filling too."""

import errno
import logging
import re
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Executor, ThreadPoolExecutor, wait
from pathlib import Path

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.cache import lease, partial
from vllm_worker.store.cache.destination import Destination
from vllm_worker.store.checksum import Checksum
from vllm_worker.store.download.download import Download
from vllm_worker.store.download.retries import retrying
from vllm_worker.store.download.selection import is_bulk
from vllm_worker.store.download.source import Access, BadDownload, Cancelled, Progress, Source
from vllm_worker.store.listing import RemoteFile
from vllm_worker.system.disk import format_size, nearest_existing

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
_LOG_EVERY = 5


class _Unusable(WorkerError):
    """One attempt at a file gave the wrong bytes."""


def loading_order(name: str) -> list[str | int]:
    """A sort key for the order in which vLLM loads files: shard 2 comes before shard 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


class Transfer:
    def __init__(
        self,
        source: Source,
        subject: str,
        commit: str,
        access: Access,
        on_landed: Callable[[RemoteFile, Path], None] = lambda file, path: None,
    ) -> None:
        self._source, self._subject, self._commit, self._access = source, subject, commit, access
        self._on_landed = on_landed

    def run(self, files: list[RemoteFile], destination: Destination, reserve: float = 0) -> None:
        """Fetches the files that the destination lacks, or waits while another worker does.

        Raises OSError if the disk fails, or if less than the share `reserve` of it would stay free.
        """
        pending = deque(sorted(files, key=lambda file: loading_order(file.name)))

        def done() -> bool:
            # Stops at the first gap, so that waiting workers do not flood the volume with reads.
            while pending and self._has_landed(pending[0], destination):
                pending.popleft()
            return not pending

        kind = "weights" if any(map(is_bulk, files)) else "small"
        turn = lease.Lease(destination.leases / f"{self._commit}.{kind}.lease", self._subject)
        try:
            turn.acquire(done, self._access.on_pace)
            missing = [file for file in pending if not self._has_landed(file, destination)]
            if missing:
                destination.scratch.mkdir(parents=True, exist_ok=True)
                self._make_room(missing, destination, reserve)
                self._fetch_all(missing, destination, turn)
                # A worker that is still downloading one of these files will find the finished file
                # instead.
                whole = {file.blob for file in files}
                partial.sweep(
                    destination.scratch,
                    lambda blob, age: blob in whole if blob else age > lease.STALE_AFTER,
                )
        finally:
            turn.release()

    def _has_landed(self, file: RemoteFile, destination: Destination) -> bool:
        held = destination.holds(file)
        if held:
            self._on_landed(file, destination.path_of(file))
        return held

    def _make_room(self, files: list[RemoteFile], destination: Destination, reserve: float) -> None:
        def check() -> None:
            size = sum(file.size for file in files)
            scratch = destination.scratch
            check_room(scratch, size - partial.bytes_on_disk(scratch, files), reserve)

        try:
            check()
        except OSError:
            # As a last resort, delete all stalled downloads. A worker that was only slow has to
            # start its file again.
            partial.sweep(destination.scratch, lambda _, age: age > lease.STALE_AFTER)
            check()

    def _fetch_all(
        self, files: list[RemoteFile], destination: Destination, turn: lease.Lease
    ) -> None:
        size = sum(file.size for file in files)
        total, progress = format_size(size), Progress()
        what = f"{len(files)} file(s) of {self._subject}, {total},"
        logger.info("Fetching %s to %s", what, destination.root)
        started = logged = time.monotonic()
        threads = self._access.threads
        # Each file queues its pieces after those of the one before, so they land in this order.
        queued = [threading.Event() for _ in range(len(files) + 1)]
        queued[0].set()
        with ThreadPoolExecutor(threads) as connections, ThreadPoolExecutor(threads) as pool:

            def fetch(place: int) -> None:
                queued[place].wait()
                try:
                    self._fetch(files[place], destination, progress, connections, queued[place + 1])
                finally:
                    queued[place + 1].set()

            running = {pool.submit(fetch, place) for place in range(len(files))}
            try:
                while running:
                    finished, running = wait(running, lease.STALE_AFTER / 15, FIRST_EXCEPTION)
                    for job in finished:
                        job.result()
                    status = f"{format_size(min(size, progress.received))} of {total}"
                    now = time.monotonic()
                    speed = progress.received / (now - started)
                    settled = speed > 0 and now - started >= _LOG_EVERY
                    left = max(0, size - progress.received) / speed if settled else None
                    turn.renew(progress.steps, status, left)
                    if running and now - logged >= _LOG_EVERY:
                        logger.info(
                            "Fetching %s: %s, %s/s", self._subject, status, format_size(speed)
                        )
                        self._access.on_pace(left or 0)
                        logged = now
            finally:
                progress.cancelled.set()
        logger.info("Fetched %s in %.1f s", what, time.monotonic() - started)

    def _fetch(
        self,
        file: RemoteFile,
        destination: Destination,
        progress: Progress,
        connections: Executor,
        queued: threading.Event,
    ) -> None:
        """Fetches one file, and starts it again if its bytes turn out to be wrong."""
        may_resume = is_bulk(file)

        def attempt() -> None:
            nonlocal may_resume
            progress.advance()
            if self._has_landed(file, destination):
                return
            # Bytes that an earlier download left can be trusted only if a checksum covers them.
            resume = may_resume and self._source.checksum(file) is not None
            may_resume = False
            try:
                self._download(file, destination, progress, connections, queued, resume=resume)
            except BadDownload as error:
                if not self._has_landed(file, destination):
                    message = f"The download of {file.name} is unusable: {error}."
                    raise _Unusable(Code.DOWNLOAD_CORRUPT, message) from error

        try:
            retrying(attempt, [0] * (_ATTEMPTS - 1), lambda error: isinstance(error, _Unusable))
        except _Unusable as error:
            raise WorkerError(
                Code.DOWNLOAD_CORRUPT,
                f"{file.name} of {self._subject} was fetched {_ATTEMPTS} times in vain:"
                f" {error.__cause__}.",
                "Check any proxy or mirror on the way, and the disk.",
                Blame.HOST,
            ) from error

    def _download(
        self,
        file: RemoteFile,
        destination: Destination,
        progress: Progress,
        connections: Executor,
        queued: threading.Event,
        *,
        resume: bool,
    ) -> None:
        """Downloads, verifies and publishes one file. Raises BadDownload if a retry may help."""
        source, commit = self._source, self._commit
        try:
            part = partial.Partial(destination.scratch, file, resume=resume)
        except FileNotFoundError:
            raise BadDownload("it was removed as it began") from None
        keep = False
        try:
            download = Download(source, file, commit, part, progress)
            found = download.run(connections, queued.set)
            source.vouch(file, commit, found)
            part.close()
            proven = download.checksum
            if proven and proven.digest != found:
                proven = None  # the ETag turned out not to be a hash
            self._publish(file, part.path, destination, proven)
            self._on_landed(file, destination.path_of(file))
        except BadDownload:
            source.explain_failure(commit)
            raise
        except FileNotFoundError:
            raise BadDownload("it was removed while this worker stood still") from None
        except (WorkerError, Cancelled) as error:
            keep = is_bulk(file)
            if isinstance(error, WorkerError):
                keep = keep and error.code != Code.DOWNLOAD_CORRUPT
                source.explain_failure(commit)
            raise
        finally:
            part.leave(keep=keep)

    def _publish(
        self, file: RemoteFile, verified: Path, destination: Destination, proven: Checksum | None
    ) -> None:
        """Moves a verified file into place, under a lease.

        Where a rename is a copy, the file looks missing while another worker publishes it. The
        lease keeps both from copying at once.
        """
        turn = lease.Lease(destination.leases / f"{file.blob}.lease", file.name)
        try:
            turn.acquire(lambda: destination.holds(file))
            # Copying over a finished file would truncate it for those who are reading it.
            if not destination.holds(file):
                destination.publish(file, verified)
                if proven:
                    destination.mark_verified(file, proven)
        finally:
            turn.release()


def check_room(folder: Path, size: int, reserve: float) -> None:
    """Raises OSError unless `size` bytes fit, with the share `reserve` of the disk left free."""
    usage = shutil.disk_usage(nearest_existing(folder))
    room = max(0, usage.free - int(usage.total * reserve))
    # Some FUSE file systems report a size of zero.
    if usage.total and size > room:
        kept = f", keeping the {reserve:.0%} free that RunPod's SDK demands" if reserve else ""
        raise OSError(errno.ENOSPC, f"room for {room} bytes{kept}")


def disk_error(subject: str, size: int, failures: dict[str, OSError]) -> WorkerError:
    """The error for a download that no disk could take. `failures` has each disk's reason."""
    full = any(error.errno in (errno.ENOSPC, errno.EDQUOT) for error in failures.values())
    lines = "".join(f"\n- {place}: {error.strerror or error}" for place, error in failures.items())
    lines = lines or " no cache can be written."
    return WorkerError(
        Code.DISK_FULL if full else Code.DISK_UNWRITABLE,
        f"{subject} needs {size} more bytes ({format_size(size)}), and no disk takes them:{lines}",
        "Enlarge or free the volume or the container disk."
        if full
        else "Set LOCAL_CACHE_DIR, or the folder to fetch to, to a place that can be written.",
        Blame.HOST,
    )
