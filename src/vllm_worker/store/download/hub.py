"""The Hugging Face Hub as a source. Imported only when something must be fetched."""

import contextlib
import functools
import hashlib
import logging
import os
import re
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import requests
import urllib3
from huggingface_hub import HfApi, constants, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from vllm_worker.codes import Code
from vllm_worker.disk import private_path, remove
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.download.source import (
    CHUNK,
    Access,
    BadDownload,
    Hasher,
    Progress,
    RateLimited,
    copy_range,
    hash_file,
    retrying,
)
from vllm_worker.store.listing import Listing, RemoteFile, is_safe_name
from vllm_worker.store.reference import COMMIT, DEFAULT_REVISION, HubRepo

logger = logging.getLogger(__name__)

_TIMEOUT = 15
_OFFICIAL_HUB = "https://huggingface.co"
_XET_FROM = 64 * 2**20


class HubSource:
    """Asks by commit, and by branch where a mirror knows no commits."""

    def __init__(self, repo: HubRepo, access: Access) -> None:
        self._repo_id = repo.repo_id
        self._branch = DEFAULT_REVISION if COMMIT.fullmatch(repo.revision) else repo.revision
        self._files_by_branch = False
        self._token = access.token
        self._retry_listing = access.retry_listing
        self._endpoint = (access.variables.get("HF_ENDPOINT") or _OFFICIAL_HUB).rstrip("/")
        self._api = HfApi(endpoint=self._endpoint, token=access.token)
        self._headers = build_hf_headers(token=access.token, library_name="vllm-worker")
        # huggingface_hub's own client reads 64 kB at a time and checks no checksum.
        self._session = requests.Session()
        adapter = requests.adapters.HTTPAdapter(pool_maxsize=access.threads)
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, adapter)

    def list(self, revision: str) -> Listing:
        attempt = functools.partial(self._list, revision)
        return retrying(attempt) if self._retry_listing else attempt()

    def _list(self, revision: str) -> Listing:
        info = self._look_up(revision)
        entries: dict[str, Any] = {entry.rfilename: entry for entry in info.siblings or ()}
        if any(entry.size is None for entry in entries.values()):
            entries = self._tree(info.sha)  # some mirrors give sizes only there
        files = {}
        for name, entry in entries.items():
            if not is_safe_name(name):
                logger.warning("Skipping %r in %s: it is not a safe path.", name, self._repo_id)
            elif entry.lfs:
                files[name] = RemoteFile(name, entry.lfs.size, entry.lfs.sha256, "sha256")
            else:
                files[name] = RemoteFile(name, entry.size, entry.blob_id or info.sha + ":", "git")
        return Listing(info.sha, files)

    def _look_up(self, revision: str) -> Any:
        def ask(name: str) -> Any:
            return self._api.model_info(
                self._repo_id, revision=name, files_metadata=True, timeout=_TIMEOUT
            )

        by_commit = COMMIT.fullmatch(revision)
        with self._explaining_failure(revision):
            try:
                info = ask(revision)
            except Exception as error:
                if not (by_commit and _is_not_found(error)):
                    raise
                info = ask(self._branch)
        if not info.sha or not COMMIT.fullmatch(info.sha):
            raise self._unreachable("its reply names no commit")
        if by_commit and info.sha != revision:
            raise self._refusal(404, {"X-Error-Code": "RevisionNotFound"}, revision)
        return info

    def _tree(self, commit: str) -> dict[str, Any]:
        def ask(name: str) -> dict[str, Any]:
            tree = self._api.list_repo_tree(self._repo_id, revision=name, recursive=True)
            return {entry.path: entry for entry in tree if hasattr(entry, "size")}

        get_session().timeout = _TIMEOUT  # that call takes none
        with self._explaining_failure(self._branch):
            try:
                return ask(commit)
            except Exception as error:
                if not _is_not_found(error):
                    raise
            entries = ask(self._branch)
        self._files_by_branch = True
        self._check_branch_is_at(commit)
        return entries

    @contextlib.contextmanager
    def _explaining_failure(self, revision: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the classes vary with the HTTP library behind the client
            if (response := getattr(error, "response", None)) is not None:
                raise self._refusal(response.status_code, response.headers, revision) from error
            raise self._unreachable(type(error).__name__) from error

    def _check_branch_is_at(self, commit: str) -> None:
        if (latest := self._look_up(self._branch).sha) != commit:
            raise WorkerError(
                Code.BRANCH_MOVED,
                f"{self._branch} of {self._repo_id} moved from {commit[:12]} to {latest[:12]} while"
                f" it was being fetched, and {self._endpoint} serves nothing by commit.",
                "Start again: the files that did not change are kept.",
                Blame.HOST,
            )

    def download(self, file: RemoteFile, commit: str, path: Path, progress: Progress) -> None:
        try:
            proven = self._download(file, commit, path, progress)
        except (BadDownload, WorkerError):
            if self._files_by_branch:
                self._check_branch_is_at(commit)
            raise
        if self._files_by_branch and not proven:
            self._check_branch_is_at(commit)

    def _download(self, file: RemoteFile, commit: str, path: Path, progress: Progress) -> bool:
        """Returns whether a checksum vouches for the file."""
        hasher = _hasher_for(file)
        if self._prefers_xet(file) and self._download_with_xet(file, commit, path, progress):
            if hasher:
                hash_file(path, hasher, progress)
        else:
            read_from = functools.partial(self._read, file.name, commit)
            with path.open("wb", buffering=0) as out:
                copy_range(read_from, range(file.size), out.fileno(), hasher, progress)
        if hasher and hasher.hexdigest() != file.digest:
            raise BadDownload("its checksum is wrong")
        return hasher is not None

    def read_start(self, file: RemoteFile, commit: str) -> bytes:
        with contextlib.closing(self._read(file.name, commit, 0, min(file.size, CHUNK))) as chunks:
            return next(chunks, b"")

    def matches(self, file: RemoteFile, path: Path) -> bool | None:
        hasher = _hasher_for(file)
        return hash_file(path, hasher, Progress()) == file.digest if hasher else None

    def _prefers_xet(self, file: RemoteFile) -> bool:
        # Xet, the Hub's own protocol, spreads one file over many connections. Mirrors lack it.
        enabled = self._endpoint == _OFFICIAL_HUB and not constants.HF_HUB_DISABLE_XET
        return enabled and not self._files_by_branch and file.size >= _XET_FROM

    def _download_with_xet(
        self, file: RemoteFile, commit: str, path: Path, progress: Progress
    ) -> bool:
        folder = private_path(path.parent)
        try:
            with ThreadPoolExecutor(1) as pool:
                job = pool.submit(
                    hf_hub_download,
                    self._repo_id,
                    file.name,
                    revision=commit,
                    local_dir=folder,
                    cache_dir=folder,
                    token=self._token,
                    endpoint=self._endpoint,
                )
                seen = 0
                while not wait([job], timeout=0.5).done:
                    if (written := _bytes_under(folder)) > seen and not progress.cancelled:
                        os.utime(folder)  # or it would be swept away as abandoned
                        progress.advance(written - seen)
                        seen = written
            if error := job.exception():
                # Plain HTTP either works, or tells the disk's faults from the network's.
                logger.warning("Fetching %s over HTTP after %s.", file.name, type(error).__name__)
                progress.advance(-seen)
                return False
            (folder / file.name).replace(path)
            progress.advance(file.size - seen)
            return True
        finally:
            remove(folder)

    def _request(self, name: str, commit: str, start: int, stop: int) -> requests.Response:
        headers = {**self._headers, "Accept-Encoding": "identity"}
        if start or stop:
            headers["Range"] = f"bytes={start}-{stop - 1 if stop else ''}"
        timeout = (_TIMEOUT, max(_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT))

        def ask(revision: str) -> requests.Response:
            url = hf_hub_url(self._repo_id, name, revision=revision, endpoint=self._endpoint)
            return self._session.get(url, headers=headers, stream=True, timeout=timeout)

        if not self._files_by_branch:
            if (reply := ask(commit)).status_code != 404:
                return reply
            reply.close()
        reply = ask(self._branch)
        if reply.ok:
            self._files_by_branch = True
        return reply

    def _read(
        self, name: str, commit: str, start: int, stop: int = 0
    ) -> Generator[bytes, None, None]:
        try:
            with self._request(name, commit, start, stop) as reply:
                if not reply.ok:
                    raise self._refusal(reply.status_code, reply.headers, None)
                skip = 0 if reply.status_code == 206 else start
                while chunk := reply.raw.read(CHUNK, decode_content=True):
                    if skip < len(chunk):
                        yield chunk[skip:]
                    skip = max(0, skip - len(chunk))
        except (OSError, urllib3.exceptions.HTTPError) as error:
            # Only the class: the text of these errors may hold a signed URL.
            raise self._unreachable(type(error).__name__) from error

    def _unreachable(self, cause: str) -> WorkerError:
        return WorkerError(
            Code.HUB_UNREACHABLE,
            f"{self._endpoint} did not deliver {self._repo_id} ({cause}).",
            "Check the network and HF_ENDPOINT, or fill a volume with `vllm-worker fetch`.",
            Blame.HOST,
        )

    def _refusal(
        self, status: int, headers: Mapping[str, str], revision: str | None
    ) -> WorkerError:
        repo, reason = self._repo_id, headers.get("X-Error-Code")
        has_token = "authorization" in self._headers
        if status == 429:
            hint = "Try again later." if has_token else "Set HF_TOKEN, which raises the limit."
            message = f"The Hub is rate-limiting requests for {repo}."
            limited = RateLimited(Code.HUB_RATE_LIMITED, message, hint, Blame.HOST)
            if (seconds := headers.get("Retry-After", "")).isdecimal():
                limited.retry_after = float(seconds)
            return limited
        if reason == "GatedRepo":
            code, message = Code.MODEL_GATED, f"{repo} is gated, and "
            message += "this token has no access." if has_token else "HF_TOKEN is not set."
            hint = f"Accept its terms at {self._endpoint}/{repo}; set HF_TOKEN to that account's."
        elif reason == "RevisionNotFound":
            code, message = Code.REVISION_NOT_FOUND, f"{repo} has no revision {revision}."
            hint = "Set the revision to one of its branches, tags or commits."
        elif status not in (401, 403, 404) or (revision is None and not reason and status != 401):
            # Includes a download link that the CDN refuses: the next attempt gets a fresh one.
            return self._unreachable(f"HTTP {status}")
        elif status == 401 and has_token and reason != "RepoNotFound":
            code, message = Code.HUB_TOKEN_INVALID, f"The Hub refused HF_TOKEN for {repo}."
            hint = "Set HF_TOKEN to a valid token with read access."
        elif status in (401, 403):
            code = Code.MODEL_PRIVATE
            message = f"{repo} is private, or does not exist: the Hub does not tell which"
            message += " to this token." if has_token else " without a token."
            hint = "Check the spelling; for a private repo, set HF_TOKEN to a token that reads it."
        else:
            code, message = Code.MODEL_NOT_FOUND, f"{repo} is not on the Hub, nor a folder here."
            hint = "Check the spelling, and that HF_TOKEN's account can see the repo."
        return WorkerError(code, message, hint, Blame.DEPLOYMENT)


def _is_not_found(error: Exception) -> bool:
    return getattr(getattr(error, "response", None), "status_code", None) == 404


def _hasher_for(file: RemoteFile) -> Hasher | None:
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", file.digest):
        return None
    hasher = hashlib.sha256() if len(file.digest) == 64 else hashlib.sha1(usedforsecurity=False)
    if file.algorithm == "git":
        hasher.update(b"blob %d\0" % file.size)
    return hasher


def _bytes_under(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.rglob("*.incomplete"))
    except OSError:
        return 0
