"""Lists and reads the files in an S3 or TOS bucket.

boto3 is slow to import, so this module is imported only when a bucket must be asked.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import urllib3
from botocore.exceptions import BotoCoreError, ClientError

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.checksum import Checksum
from vllm_worker.store.download import retries
from vllm_worker.store.download.bucket_client import VARIABLES, make_client
from vllm_worker.store.download.etags import Etags, Reply, bare_etag
from vllm_worker.store.download.source import CHUNK, Access, BadDownload, Chunks
from vllm_worker.store.listing import Listing, RemoteFile, is_safe_name
from vllm_worker.store.reference import Bucket

logger = logging.getLogger(__name__)

# RunPod's S3 API computes its ETags during the first listing. Until it is done, it does not answer,
# or it returns the same page again.
LISTING_SECONDS = 600.0
_SAME_PAGE_PAUSE = 2.0
_NO_ETAG = "modified "


def _reason_of(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def _is_access_denied(error: WorkerError) -> bool:
    cause = error.__cause__
    return isinstance(cause, ClientError) and _reason_of(cause) == "AccessDenied"


class BucketSource:
    def __init__(self, bucket: Bucket, access: Access) -> None:
        self._bucket, self._access = bucket, access
        self._prefix = f"{bucket.prefix}/" if bucket.prefix else ""
        self._client = make_client(bucket.scheme, access)
        self._etags = Etags(bucket, self._head)
        self._mismatches: dict[RemoteFile, str] = {}

    def list(self, revision: str) -> Listing:
        """A bucket has no commits, so a hash of its files' names, sizes and ETags serves as one."""
        files = retries.retrying(self._list) if self._access.retry_listing else self._list()
        if not files:
            raise self._not_found()
        content = "".join(sorted(file.blob for file in files.values()))
        return Listing(hashlib.sha256(content.encode()).hexdigest()[:40], files)

    def _list(self) -> dict[str, RemoteFile]:
        files: dict[str, RemoteFile] = {}
        client = make_client(self._bucket.scheme, self._access, read_timeout=LISTING_SECONDS)
        place = {"Bucket": self._bucket.bucket, "Prefix": self._prefix}
        deadline, tokens = time.monotonic() + LISTING_SECONDS, set()
        while True:
            page = self._ask(client.list_objects_v2, **place)
            for entry in page.get("Contents", ()):
                name = entry["Key"].removeprefix(self._prefix)
                version = entry.get("ETag") or f"{_NO_ETAG}{entry.get('LastModified')}"
                if is_safe_name(name):
                    files[name] = RemoteFile(name, entry["Size"], version, "etag")
                elif name and not name.endswith("/"):
                    logger.warning("Skipping the key %r: it is not a safe path.", entry["Key"])
            token = page.get("NextContinuationToken")
            if not page.get("IsTruncated") or not token:
                return files
            if token in tokens:
                if time.monotonic() > deadline:
                    raise self._unreachable("its listing never ends")
                time.sleep(_SAME_PAGE_PAUSE)
            tokens.add(token)
            place["ContinuationToken"] = token

    def _ask(self, operation: Callable[..., Reply], **arguments: object) -> Reply:
        def attempt() -> Reply:
            with self._translated():
                return operation(**arguments)

        # RunPod's S3 API now and then denies a request that it should allow.
        return retries.retrying(attempt, retries.LISTING_DELAYS[:2], _is_access_denied)

    def read(self, file: RemoteFile, commit: str, start: int, stop: int) -> Chunks:
        request = self._address(file) | {"Range": f"bytes={start}-{stop - 1}"}
        if not file.digest.startswith(_NO_ETAG):
            # If the object is replaced during the download, its old and new bytes must not be
            # mixed.
            request["IfMatch"] = file.digest
        reply = self._ask(self._client.get_object, **request)
        self._etags.learn(file, reply)
        with self._translated(), closing(reply["Body"]) as body:
            while chunk := body.read(CHUNK):
                yield chunk

    def read_at_once(self, file: RemoteFile, commit: str, start: int) -> None:
        return None

    def checksum(self, file: RemoteFile) -> Checksum | None:
        return self._etags.checksum(file)

    def is_binding(self, file: RemoteFile) -> bool:
        return self._etags.is_binding(file)

    def vouch(self, file: RemoteFile, commit: str, found: str | None) -> None:
        if found == bare_etag(file):
            self._etags.note_match(file)
            return
        if found is None or self._etags.is_no_md5(file):
            return
        if self._mismatches.get(file) != found:
            self._mismatches[file] = found
            raise BadDownload("its checksum is wrong")
        # The same bytes came twice, so the transfer is not at fault: the bucket holds them.
        if self._etags.is_binding(file):
            raise WorkerError(
                Code.DOWNLOAD_CORRUPT,
                f"{file.name} in {self._bucket} is damaged: it came twice with the MD5 {found},"
                f" and its ETag is {bare_etag(file)}.",
                "Upload it again. If this store's ETags only look like MD5 sums, copy the model"
                " to a folder with the store's own tool, and name that folder.",
                Blame.DEPLOYMENT,
            )
        self._etags.stop_guessing()
        logger.warning(
            "%s does not tell how %s was split for upload, so only its size is checked.",
            *(self._bucket, file.name),
        )

    def explain_failure(self, commit: str) -> None:
        """A bucket has no further reason to give."""

    def _head(self, file: RemoteFile, part: int | None) -> Reply:
        request = self._address(file) | ({"PartNumber": part} if part else {})
        try:
            reply = self._ask(self._client.head_object, **request)
            if part and reply.get("PartsCount", 0) > 1 and reply.get("ContentLength") == file.size:
                # SeaweedFS gives a part's size only in reply to a GET. The body is left unread.
                reply = self._ask(self._client.get_object, **request)
                reply["Body"].close()
        except WorkerError:
            return {}  # not every server answers for a single part
        return reply

    def _address(self, file: RemoteFile) -> dict[str, str]:
        return {"Bucket": self._bucket.bucket, "Key": self._prefix + file.name}

    def _not_found(self) -> WorkerError:
        message = f"{self._bucket} does not exist or holds no files."
        hint = "Check the bucket's name, the prefix, the endpoint and the region."
        return WorkerError(Code.MODEL_NOT_FOUND, message, hint, Blame.DEPLOYMENT)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """Turns boto3's exceptions into WorkerErrors."""
        variables = ", ".join(VARIABLES[self._bucket.scheme])
        try:
            yield
        except ClientError as error:
            reason = _reason_of(error)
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
