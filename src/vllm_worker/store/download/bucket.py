"""S3 and TOS buckets as a source. Imported only when something must be fetched."""

import hashlib
import logging
import re
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import boto3
import urllib3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.download.source import (
    CHUNK,
    Access,
    BadDownload,
    Progress,
    copy_range,
    hash_file,
    retrying,
)
from vllm_worker.store.listing import Listing, RemoteFile, is_safe_name
from vllm_worker.store.reference import Bucket

logger = logging.getLogger(__name__)

_MD5_ETAG = re.compile(r"[0-9a-f]{32}(?:-(\d+))?")
_RANGE_SIZE = 64 * 2**20
_USUAL_PART_SIZES = [size * 2**20 for size in (8, 16, 5, 64, 32, 128, 100, 10, 15, 20, 50)]
VARIABLES = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "AWS_REGION"),
    "tos": ("TOS_ACCESS_KEY", "TOS_SECRET_KEY", "TOS_ENDPOINT", "TOS_REGION"),
}


def make_client(scheme: str, access: Access) -> Any:
    key, secret, endpoint, region = (
        access.variables.get(name) or None for name in VARIABLES[scheme]
    )
    options: dict[str, Any] = {"signature_version": "s3v4"}
    try:
        if scheme == "tos":
            if not endpoint or bool(key) != bool(secret):
                raise ValueError("tos:// needs TOS_ENDPOINT, and both keys or neither")
            session = boto3.Session(aws_access_key_id=key, aws_secret_access_key=secret)
            endpoint = endpoint if "://" in endpoint else f"https://{endpoint}"
            options["s3"] = {"addressing_style": "virtual"}
            signed = bool(key)
        else:
            # boto3 reads the keys and the endpoint itself, along with roles and profiles.
            session, endpoint = boto3.Session(), None
            signed = session.get_credentials() is not None
        if not signed:
            options["signature_version"] = UNSIGNED
        config = Config(
            connect_timeout=10,
            read_timeout=30,
            retries={"total_max_attempts": 1},
            max_pool_connections=2 * access.threads,
            **options,
        )
        return session.client("s3", endpoint_url=endpoint, region_name=region, config=config)
    except (BotoCoreError, ValueError) as error:
        hint = f"Check {', '.join(VARIABLES[scheme])}."
        raise WorkerError(
            Code.BUCKET_SETTINGS_INVALID, f"{error}.", hint, Blame.DEPLOYMENT
        ) from error


class BucketSource:
    def __init__(self, bucket: Bucket, access: Access) -> None:
        self._bucket = bucket
        self._retry_listing = access.retry_listing
        self._prefix = f"{bucket.prefix}/" if bucket.prefix else ""
        self._client = make_client(bucket.scheme, access)
        self._ranges = ThreadPoolExecutor(access.threads)
        self._mismatches: dict[str, str] = {}
        self._opaque_etags = False

    def list(self, revision: str) -> Listing:
        files = retrying(self._list) if self._retry_listing else self._list()
        if not files:
            raise self._not_found()
        content = "".join(sorted(file.blob for file in files.values()))
        return Listing(hashlib.sha256(content.encode()).hexdigest()[:40], files)

    def _list(self) -> dict[str, RemoteFile]:
        files = {}
        with self._translated():
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket.bucket, Prefix=self._prefix):
                for entry in page.get("Contents", ()):
                    name = entry["Key"].removeprefix(self._prefix)
                    if is_safe_name(name):
                        files[name] = RemoteFile(name, entry["Size"], entry["ETag"], "etag")
                    elif name and not name.endswith("/"):
                        logger.warning("Skipping the key %r: it is not a safe path.", entry["Key"])
        return files

    def download(self, file: RemoteFile, commit: str, path: Path, progress: Progress) -> None:
        etag = file.digest.strip('"').lower()
        part_size = self._checksum_part_size(file, etag)
        multipart = bool(part_size) and "-" in etag
        step = part_size if multipart else _RANGE_SIZE
        spans = [range(at, min(at + step, file.size)) for at in range(0, file.size, step)]
        inline = bool(part_size) and (multipart or len(spans) == 1)
        with path.open("wb", buffering=0) as out:
            jobs = [
                self._ranges.submit(self._copy, file, span, out.fileno(), inline, progress)
                for span in spans
            ]
            try:
                digests = [job.result() for job in jobs]
            finally:
                # No range may outlive the descriptor: its number would be reused for another file.
                wait([job for job in jobs if not job.cancel()])
        if not part_size:
            return
        if multipart:
            found = _multipart_etag(digests)
        else:
            found = digests[0].hex() if inline else hash_file(path, _md5(), progress)
        self._verify(file, etag, found)

    def read_start(self, file: RemoteFile, commit: str) -> bytes:
        return b"".join(self._read(file, 0, min(file.size, CHUNK)))

    def matches(self, file: RemoteFile, path: Path) -> bool | None:
        etag = file.digest.strip('"').lower()
        if not (part_size := self._checksum_part_size(file, etag)):
            return None
        if "-" not in etag:
            return hash_file(path, _md5(), Progress()) == etag
        digests = []
        with path.open("rb") as local:
            for _ in range(0, file.size, part_size):
                part = _md5()
                for at in range(0, part_size, CHUNK):
                    part.update(local.read(min(CHUNK, part_size - at)))
                digests.append(part.digest())
        return _multipart_etag(digests) == etag

    def _verify(self, file: RemoteFile, etag: str, found: str) -> None:
        if found == etag:
            return
        # That an ETag is an MD5 is only a custom. Two equal downloads show that this one is not.
        if self._mismatches.get(file.name) != found:
            self._mismatches[file.name] = found
            raise BadDownload("its checksum is wrong")
        self._opaque_etags = True
        logger.warning("The ETags in %s are no MD5 sums; checking sizes only.", self._bucket)

    def _checksum_part_size(self, file: RemoteFile, etag: str) -> int:
        """The size of the pieces that the ETag was computed over, or 0 if it cannot be checked."""
        match = _MD5_ETAG.fullmatch(etag)
        if not match or self._opaque_etags or not file.size:
            return 0
        count = int(match[1] or 1)
        if count == 1 and file.size <= _RANGE_SIZE:
            return file.size
        try:
            with self._translated():
                head = self._client.head_object(**self._address(file), PartNumber=1)
        except WorkerError:
            head = {}  # not every server answers for a single part
        if str(head.get("ServerSideEncryption")).startswith("aws:kms"):
            return 0
        sizes = [head.get("ContentLength") or file.size, *_USUAL_PART_SIZES]
        return next((size for size in sizes if -(-file.size // size) == count), 0)

    def _copy(
        self, file: RemoteFile, span: range, descriptor: int, hashed: bool, progress: Progress
    ) -> bytes:
        hasher = _md5()
        copy_range(
            lambda start: self._read(file, start, span.stop),
            span,
            descriptor,
            hasher if hashed else None,
            progress,
        )
        return hasher.digest()

    def _address(self, file: RemoteFile) -> dict[str, str]:
        return {"Bucket": self._bucket.bucket, "Key": self._prefix + file.name}

    def _read(self, file: RemoteFile, start: int, stop: int) -> Generator[bytes, None, None]:
        with self._translated():
            # IfMatch keeps the ranges of an object that is replaced meanwhile from being mixed.
            reply = self._client.get_object(
                **self._address(file), Range=f"bytes={start}-{stop - 1}", IfMatch=file.digest
            )
            with closing(reply["Body"]) as body:
                while chunk := body.read(CHUNK):
                    yield chunk

    def _not_found(self) -> WorkerError:
        message = f"{self._bucket} does not exist or holds no files."
        hint = "Check the bucket's name, the prefix, the endpoint and the region."
        return WorkerError(Code.MODEL_NOT_FOUND, message, hint, Blame.DEPLOYMENT)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        variables = ", ".join(VARIABLES[self._bucket.scheme])
        try:
            yield
        except ClientError as error:
            reason = error.response.get("Error", {}).get("Code", "")
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if status == 412 or reason == "NoSuchKey":
                message = f"{self._bucket} changed while it was being fetched."
                hint = "Start again once the upload has finished."
                raise WorkerError(Code.BUCKET_CHANGED, message, hint, Blame.HOST) from error
            if status == 404:
                raise self._not_found() from error
            if status in (301, 400, 401, 403) and reason != "RequestTimeout":
                message = f"{self._bucket} refused access ({reason})."
                hint = f"Check {variables}. The key must be allowed to list and to read."
                raise WorkerError(Code.BUCKET_DENIED, message, hint, Blame.DEPLOYMENT) from error
            raise self._unreachable(reason or f"HTTP {status}") from error
        except (BotoCoreError, OSError, urllib3.exceptions.HTTPError) as error:
            raise self._unreachable(type(error).__name__) from error

    def _unreachable(self, cause: str) -> WorkerError:
        message = f"{self._client.meta.endpoint_url} did not deliver {self._bucket} ({cause})."
        hint = f"Check the network and {VARIABLES[self._bucket.scheme][2]}."
        return WorkerError(Code.BUCKET_UNREACHABLE, message, hint, Blame.HOST)


def _multipart_etag(digests: list[bytes]) -> str:
    return f"{_md5(b''.join(digests)).hexdigest()}-{len(digests)}"


def _md5(data: bytes = b"") -> "hashlib._Hash":
    return hashlib.md5(data, usedforsecurity=False)
