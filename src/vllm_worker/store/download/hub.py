"""Lists and reads the files of a repo on the Hugging Face Hub, or on a mirror of it.

huggingface_hub is slow to import, so this module is imported only when the Hub must be asked.
"""

import contextlib
import functools
import logging
import posixpath
from collections.abc import Iterator
from typing import Any

import requests
import urllib3
from huggingface_hub import HfApi, ModelInfo, constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.privacy.addresses import owner_only
from vllm_worker.store.checksum import Checksum
from vllm_worker.store.download.hub_errors import HubErrors
from vllm_worker.store.download.retries import retrying
from vllm_worker.store.download.source import (
    CHUNK,
    Access,
    BadDownload,
    Chunks,
    NeedsOneStream,
)
from vllm_worker.store.download.xet import Xet
from vllm_worker.store.listing import Listing, RemoteFile, is_safe_name
from vllm_worker.store.reference import COMMIT, DEFAULT_REVISION, HubRepo

logger = logging.getLogger(__name__)

_TIMEOUT = 15
_OFFICIAL_HUB = "https://huggingface.co"
_XET_FROM = 64 * 2**20


class HubSource:
    """Requests files by commit. If a mirror does not support that, it requests them by branch."""

    def __init__(self, repo: HubRepo, access: Access) -> None:
        self._repo_id = repo.repo_id
        self._prefix = f"{repo.subfolder}/" if repo.subfolder else ""
        self._branch = DEFAULT_REVISION if COMMIT.fullmatch(repo.revision) else repo.revision
        self._files_by_branch = False
        self._links: dict[tuple[str, str], str] = {}
        self._retry_listing = access.retry_listing
        self._endpoint = (access.variables.get("HF_ENDPOINT") or _OFFICIAL_HUB).rstrip("/")
        self._api = HfApi(endpoint=self._endpoint, token=access.token)
        self._headers = build_hf_headers(token=access.token, library_name="vllm-worker")
        self._errors = HubErrors(self._endpoint, self._repo_id, "authorization" in self._headers)
        self._xet = Xet(self._headers)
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
        assert info.sha
        entries: dict[str, Any] = {entry.rfilename: entry for entry in info.siblings or ()}
        if any(entry.size is None for entry in entries.values()):
            entries = self._tree(info.sha)  # some mirrors give sizes only there
        files = {}
        for path, entry in entries.items():
            if not path.startswith(self._prefix):
                continue
            name = path.removeprefix(self._prefix)
            if not is_safe_name(name):
                logger.warning("Skipping %r in %s: it is not a safe path.", name, self._repo_id)
            elif entry.lfs:
                files[name] = RemoteFile(name, entry.lfs.size, entry.lfs.sha256, "sha256")
            else:
                files[name] = RemoteFile(name, entry.size, entry.blob_id or info.sha + ":", "git")
        if self._prefix and not files:
            folders = sorted({posixpath.dirname(path) for path in entries} - {""})
            hint = owner_only(f"Its folders are: {', '.join(folders[:20]) or 'none'}.")
            message = f"{self._repo_id} has no folder {self._prefix}."
            raise WorkerError(Code.MODEL_NOT_FOUND, message, hint, Blame.DEPLOYMENT)
        return Listing(info.sha, files)

    def _look_up(self, revision: str) -> ModelInfo:
        def ask(name: str) -> ModelInfo:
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
            raise self._errors.unreachable("its reply names no commit")
        if by_commit and info.sha != revision:
            raise self._errors.refusal(404, {"X-Error-Code": "RevisionNotFound"}, revision)
        return info

    def _tree(self, commit: str) -> dict[str, Any]:
        def ask(name: str) -> dict[str, Any]:
            tree = self._api.list_repo_tree(self._repo_id, revision=name, recursive=True)
            return {entry.path: entry for entry in tree if hasattr(entry, "size")}

        get_session().timeout = _TIMEOUT  # list_repo_tree has no parameter for it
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
        except Exception as error:  # its class depends on huggingface_hub's HTTP library
            response = getattr(error, "response", None)
            if response is not None:
                raise self._errors.refusal(
                    response.status_code, response.headers, revision
                ) from error
            raise self._errors.unreachable(type(error).__name__) from error

    def _check_branch_is_at(self, commit: str) -> None:
        latest = self._look_up(self._branch).sha or ""
        if latest != commit:
            raise WorkerError(
                Code.BRANCH_MOVED,
                f"{self._branch} of {self._repo_id} moved from {commit[:12]} to {latest[:12]} while"
                f" it was being fetched, and {self._endpoint} serves nothing by commit.",
                "Start again: the files that did not change are kept.",
                Blame.HOST,
            )

    def checksum(self, file: RemoteFile) -> Checksum | None:
        return file.checksum

    def is_binding(self, file: RemoteFile) -> bool:
        return True

    def vouch(self, file: RemoteFile, commit: str, found: str | None) -> None:
        if found is None:
            self.explain_failure(commit)
        elif found != file.digest:
            raise BadDownload("its checksum is wrong")

    def explain_failure(self, commit: str) -> None:
        if self._files_by_branch:
            self._check_branch_is_at(commit)

    def read_at_once(self, file: RemoteFile, commit: str, start: int) -> Chunks | None:
        if not self._prefers_xet(file) or start == file.size:
            return None
        url = hf_hub_url(
            self._repo_id, self._prefix + file.name, revision=commit, endpoint=self._endpoint
        )
        return self._xet.read(url, file, start)

    def _prefers_xet(self, file: RemoteFile) -> bool:
        # Mirrors do not support Xet.
        enabled = self._endpoint == _OFFICIAL_HUB and not constants.HF_HUB_DISABLE_XET
        return enabled and not self._files_by_branch and file.size >= _XET_FROM

    def read(self, file: RemoteFile, commit: str, start: int, stop: int) -> Chunks:
        is_part = stop < file.size
        span = {"Range": f"bytes={start}-{stop - 1 if is_part else ''}"} if start or is_part else {}
        try:
            with self._request(
                self._prefix + file.name, commit, {"Accept-Encoding": "identity", **span}
            ) as reply:
                if not reply.ok:
                    # After a redirect, a 403 comes from the CDN. Its headers must not be read as
                    # the Hub's.
                    said = {} if reply.history and reply.status_code == 403 else reply.headers
                    raise self._errors.refusal(reply.status_code, said, None)
                if is_part and reply.status_code != 206:
                    raise NeedsOneStream
                skip = 0 if reply.status_code == 206 else start
                while chunk := reply.raw.read(CHUNK, decode_content=True):
                    if skip < len(chunk):
                        yield chunk[skip:]
                    skip = max(0, skip - len(chunk))
        except (OSError, urllib3.exceptions.HTTPError) as error:
            # Only the class: the text of these errors may hold a signed URL.
            raise self._errors.unreachable(type(error).__name__) from error

    def _request(self, name: str, commit: str, headers: dict[str, str]) -> requests.Response:
        timeout = (_TIMEOUT, max(_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT))
        get = functools.partial(self._session.get, stream=True, timeout=timeout)
        # The redirect's target is reused, because a file has many pieces and the Hub counts each
        # request against its rate limit.
        link = self._links.get((name, commit))
        if link:
            reply = get(link, headers=headers)
            if reply.ok:
                return reply
            reply.close()
            self._links.pop((name, commit), None)

        def ask(revision: str) -> requests.Response:
            url = hf_hub_url(self._repo_id, name, revision=revision, endpoint=self._endpoint)
            reply = get(url, headers=self._headers | headers)
            if reply.ok and reply.history and "Authorization" not in reply.request.headers:
                self._links[name, commit] = reply.url
            return reply

        if not self._files_by_branch:
            reply = ask(commit)
            if reply.status_code != 404:
                return reply
            reply.close()
        reply = ask(self._branch)
        if reply.ok:
            self._files_by_branch = True
        return reply


def _is_not_found(error: Exception) -> bool:
    return getattr(getattr(error, "response", None), "status_code", None) == 404
