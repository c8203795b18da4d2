"""Where start-up archives live between workers: in a folder, or in a bucket."""

import contextlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from vllm_worker.errors import WorkerError
from vllm_worker.store import Access, Bucket

MAX_FOLDER_BYTES = 8 * 2**30
_ABANDONED_SECONDS = 3600
_OURS = (".gz", ".bad", ".partial")


def can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return True
    except OSError:
        return False


class ArchiveStore(Protocol):
    """Every failure is an OSError, and that of an absent archive a FileNotFoundError."""

    def open(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]: ...
    def has(self, name: str) -> bool: ...
    def can_store(self) -> bool: ...
    def store(self, name: str, archive: IO[bytes]) -> None: ...
    def set_aside(self, name: str) -> None: ...
    def remove(self, name: str) -> None: ...


@dataclass(frozen=True)
class FolderStore:
    folder: Path

    def __str__(self) -> str:
        return str(self.folder)

    def open(self, name: str) -> IO[bytes]:
        file = (self.folder / name).open("rb")
        with contextlib.suppress(OSError):
            os.utime(self.folder / name)  # the least recently used archive is the first to go
        return file

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def can_store(self) -> bool:
        return can_write(self.folder)

    def store(self, name: str, archive: IO[bytes]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            with partial.open("wb") as target:
                shutil.copyfileobj(archive, target)
                target.flush()
                os.fsync(target.fileno())
            partial.replace(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)
        self._prune()

    def set_aside(self, name: str) -> None:
        (self.folder / name).replace((self.folder / name).with_suffix(".bad"))

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

    def _prune(self) -> None:
        total = 0
        with contextlib.suppress(FileNotFoundError):  # another worker is pruning
            stats = {path: path.stat() for path in self.folder.iterdir() if path.suffix in _OURS}
            for path, stat in sorted(stats.items(), key=lambda item: -item[1].st_mtime):
                total += stat.st_size
                is_old = time.time() - stat.st_mtime > _ABANDONED_SECONDS
                if (path.suffix == ".partial" and is_old) or total > MAX_FOLDER_BYTES:
                    path.unlink()


@dataclass(frozen=True)
class BucketStore:
    bucket: Bucket
    access: Access

    def __str__(self) -> str:
        return str(self.bucket)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with self._client(name) as (client, place):
            yield client.get_object(**place)["Body"]

    def has(self, name: str) -> bool:
        return self._did(name, lambda client, place: client.head_object(**place))

    def can_store(self) -> bool:
        return True  # only an upload would tell, and the owner named the bucket for this

    def store(self, name: str, archive: IO[bytes]) -> None:
        with self._client(name) as (client, place):
            client.put_object(**place, Body=archive)

    def set_aside(self, name: str) -> None:
        self.remove(name)

    def remove(self, name: str) -> None:
        self._did(name, lambda client, place: client.delete_object(**place))

    def _did(self, name: str, action: Callable[[Any, dict[str, str]], object]) -> bool:
        with contextlib.suppress(FileNotFoundError), self._client(name) as (client, place):
            action(client, place)
            return True
        return False

    @contextlib.contextmanager
    def _client(self, name: str) -> Iterator[tuple[Any, dict[str, str]]]:
        from botocore.exceptions import BotoCoreError, ClientError
        from urllib3.exceptions import HTTPError

        from vllm_worker.store.download.bucket_client import make_client

        place = {"Bucket": self.bucket.bucket, "Key": f"{self.bucket.prefix}/{name}"}
        try:
            yield make_client(self.bucket.scheme, self.access), place
        except ClientError as error:
            reason = error.response.get("Error", {}).get("Code")
            kind = FileNotFoundError if reason in ("404", "NoSuchKey") else OSError
            raise kind(f"the bucket answered {reason}") from error
        except (BotoCoreError, HTTPError) as error:
            raise OSError(f"the bucket did not answer ({type(error).__name__})") from error
        except WorkerError as error:
            raise OSError(error.message) from error
