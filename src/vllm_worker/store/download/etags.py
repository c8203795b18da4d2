"""Works out whether an S3 object's ETag can be used as a checksum.

An ETag is normally the MD5 of the object. It is not if the object is encrypted with a KMS key or a
customer's key, or is in a directory bucket. For an object that was uploaded in parts, it is usually
the MD5 of the parts' MD5s, so the size of the parts must be found out.
"""

import functools
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm_worker.store.checksum import Checksum
from vllm_worker.store.download.selection import is_bulk
from vllm_worker.store.listing import RemoteFile
from vllm_worker.store.reference import Bucket

Reply = Mapping[str, Any]

_MD5_ETAG = re.compile(r"[0-9a-f]{32}(?:-([1-9]\d{0,4}))?")
_USUAL_PART_SIZES = [size * 2**20 for size in (8, 16, 5, 64, 32, 128, 100, 10, 15, 20, 50)]
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
_ASKERS = 8
# For each header, the values with which the ETag is still an MD5. The names lack their prefix,
# which is "x-amz-" or that of another store.
_MD5_ONLY_WITH = {
    "server-side-encryption": ("aes256",),
    "server-side-encryption-customer-algorithm": (),
    "encryption-kms-key-name": (),
    "component-count": (),
    "object-type": ("normal", "multipart"),  # as opposed to appendable
}


def bare_etag(file: RemoteFile) -> str:
    return file.digest.strip('"').lower()


class Etags:
    def __init__(self, bucket: Bucket, head: Callable[[RemoteFile, int | None], Reply]) -> None:
        """`head` sends a HEAD request for an object or one part. It returns {} on failure."""
        self._bucket, self._head = bucket, functools.cache(head)
        self._no_md5: dict[RemoteFile, bool] = {}
        self._guesses = True
        self._proven_part_sizes: set[int] = set()

    def learn(self, file: RemoteFile, reply: Reply) -> None:
        """Notes from a reply's headers whether the object's ETag can be an MD5."""
        headers = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        said = {name.lower().split("-", 2)[-1]: value.lower() for name, value in headers.items()}
        self._no_md5[file] = said.get("storage-class") == "express_onezone" or any(
            said[name] not in values for name, values in _MD5_ONLY_WITH.items() if name in said
        )

    def is_no_md5(self, file: RemoteFile) -> bool:
        if file not in self._no_md5:
            self.learn(file, self._head(file, None))
        return self._no_md5[file]

    def checksum(self, file: RemoteFile) -> Checksum | None:
        """Returns the checksum that the ETag probably is, or None if it cannot be one."""
        match = _MD5_ETAG.fullmatch(bare_etag(file))
        if not match or not file.size or self._bucket.bucket.endswith(_DIRECTORY_BUCKETS):
            return None
        # No HEAD request is sent for a small file, because its download brings the same headers.
        if is_bulk(file) and self.is_no_md5(file):
            return None
        if not match[1]:
            return Checksum("md5", match[0])
        count = int(match[1])
        # A server that ignores part numbers returns the size of the whole object.
        sizes = [self._head(file, 1).get("ContentLength") or file.size]
        if self._guesses or self._proven_part_sizes:
            sizes += _USUAL_PART_SIZES
        part_size = next((size for size in sizes if -(-file.size // size) == count), None)
        return Checksum("md5", match[0], part_size) if part_size else None

    def is_binding(self, file: RemoteFile) -> bool:
        """Whether a checksum that differs from the ETag proves that the file is damaged."""
        checksum = self.checksum(file)
        if checksum is None or self.is_no_md5(file):
            return False
        if not checksum.part_size or checksum.part_size in self._proven_part_sizes:
            return True
        count = -(-file.size // checksum.part_size)
        # We found no documentation of how TOS computes the ETag of a multipart upload.
        if self._bucket.scheme == "tos" or self._head(file, 1).get("PartsCount") != count:
            return False
        # Parts need not be of one size.
        with ThreadPoolExecutor(_ASKERS) as pool:
            parts = pool.map(lambda number: self._head(file, number), range(1, count))
            return all(part.get("ContentLength") == checksum.part_size for part in parts)

    def note_match(self, file: RemoteFile) -> None:
        """Remembers a part size that gave the right checksum.

        The files of one upload have the same part size, so it also applies to the other files.
        """
        checksum = self.checksum(file)
        if checksum and 0 < checksum.part_size < file.size:
            self._proven_part_sizes.add(checksum.part_size)

    def stop_guessing(self) -> None:
        """Stops trying the usual part sizes, because each wrong guess costs a second download."""
        self._guesses = False
