"""Fetch files in parallel into one destination, beside any number of other workers."""

import contextlib
import errno
import logging
import shutil
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from vllm_worker.codes import Code
from vllm_worker.disk import (
    PRIVATE_SUFFIX,
    format_size,
    list_folder,
    nearest_existing,
    private_path,
    remove,
)
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.cache import lease
from vllm_worker.store.cache.destination import Destination
from vllm_worker.store.download.selection import is_bulk
from vllm_worker.store.download.source import Access, BadDownload, Progress, Source
from vllm_worker.store.listing import RemoteFile

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
_LOG_EVERY = 5


class Transfer:
    def __init__(self, source: Source, subject: str, commit: str, access: Access) -> None:
        self._source, self._subject, self._commit, self._access = source, subject, commit, access

    def run(self, files: list[RemoteFile], destination: Destination, reserve: float = 0) -> None:
        """Raises OSError if the disk fails, or would keep less than the share `reserve` free."""
        pending = list(files)

        def done() -> bool:
            # Stops at the first gap, so that waiting workers do not flood the volume with reads.
            while pending and destination.holds(pending[-1]):
                pending.pop()
            return not pending

        kind = "weights" if any(map(is_bulk, files)) else "small"
        turn = lease.Lease(destination.leases / f"{self._commit}.{kind}.lease", self._subject)
        try:
            turn.acquire(done, self._access.on_pace)
            if pending := [file for file in pending if not destination.holds(file)]:
                destination.scratch.mkdir(parents=True, exist_ok=True)
                _sweep(destination)
                check_room(destination.scratch, sum(file.size for file in pending), reserve)
                self._fetch_all(pending, destination, turn)
        finally:
            turn.release()

    def _fetch_all(
        self, files: list[RemoteFile], destination: Destination, turn: lease.Lease
    ) -> None:
        size = sum(file.size for file in files)
        total, progress = format_size(size), Progress()
        what = f"{len(files)} file(s) of {self._subject}, {total},"
        logger.info("Fetching %s to %s", what, destination.root)
        started = logged = time.monotonic()
        with ThreadPoolExecutor(self._access.threads) as pool:
            largest_first = sorted(files, key=lambda file: -file.size)
            running = {pool.submit(self._fetch, f, destination, progress) for f in largest_first}
            try:
                while running:
                    finished, running = wait(running, lease.STALE_AFTER / 15, FIRST_EXCEPTION)
                    for job in finished:
                        job.result()
                    status = f"{format_size(progress.received)} of {total}"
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
                progress.cancelled = True
        logger.info("Fetched %s in %.1f s", what, time.monotonic() - started)

    def _fetch(self, file: RemoteFile, destination: Destination, progress: Progress) -> None:
        for _ in range(_ATTEMPTS):
            progress.advance()
            if destination.holds(file):
                return
            private = private_path(destination.scratch)
            try:
                self._source.download(file, self._commit, private, progress)
                if private.stat().st_size != file.size:
                    raise BadDownload("its size is wrong")
                destination.publish(file, private)
                return
            except BadDownload as error:
                cause = str(error)
            except FileNotFoundError:
                cause = "it was removed while this worker stood still"
            finally:
                remove(private)
            logger.warning("The download of %s is unusable: %s.", file.name, cause)
        raise WorkerError(
            Code.DOWNLOAD_CORRUPT,
            f"{file.name} of {self._subject} was fetched {_ATTEMPTS} times in vain: {cause}.",
            "Check any proxy or mirror on the way, and the disk.",
            Blame.HOST,
        )


def _sweep(destination: Destination) -> None:
    """Free the space held by killed downloaders. One that was only frozen starts its file anew."""
    for path in list_folder(destination.scratch):
        if path.name.endswith(PRIVATE_SUFFIX):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > lease.STALE_AFTER:
                    remove(path)


def check_room(folder: Path, size: int, reserve: float) -> None:
    usage = shutil.disk_usage(nearest_existing(folder))
    room = max(0, usage.free - int(usage.total * reserve))
    # Some FUSE file systems report a size of zero.
    if usage.total and size > room:
        kept = f", keeping the {reserve:.0%} free that RunPod's SDK demands" if reserve else ""
        raise OSError(errno.ENOSPC, f"room for {room} bytes{kept}")


def disk_error(subject: str, size: int, failures: dict[str, OSError]) -> WorkerError:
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
