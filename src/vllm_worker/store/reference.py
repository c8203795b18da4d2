"""Decides whether a model's name means a folder, a Hub repo or a bucket."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.privacy.addresses import owner_only
from vllm_worker.store.listing import is_safe_name
from vllm_worker.system.disk import read_text
from vllm_worker.system.wording import nearest

DEFAULT_REVISION = "main"
COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_BUCKET_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_TYPO_CUTOFF = 0.75


@dataclass(frozen=True)
class Folder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def snapshot_of(self) -> "HubRepo | None":
        """The repo and commit, if this is a snapshot inside a Hub cache."""
        repo = self.path.parent.parent.name
        name = repo.removeprefix("models--").replace("--", "/")
        in_cache = self.path.parent.name == "snapshots" and repo.startswith("models--")
        if in_cache and COMMIT.fullmatch(self.path.name) and _HUB_ID.fullmatch(name):
            return HubRepo(name, self.path.name)
        return None

    @property
    def name(self) -> str:
        return self.snapshot_of.name if self.snapshot_of else self.path.name or "model"


@dataclass(frozen=True)
class HubRepo:
    repo_id: str
    revision: str = DEFAULT_REVISION
    subfolder: str = ""

    def __str__(self) -> str:
        return f"{self.repo_id}/{self.subfolder}" if self.subfolder else self.repo_id

    @property
    def name(self) -> str:
        """The repo's name as one path segment, as in the Hub's cache layout."""
        whole = self.repo_id.replace("/", "--")
        return f"{whole}--{_segment_for(self.subfolder)}" if self.subfolder else whole


def _segment_for(path: str, last: str = "") -> str:
    readable = re.sub(r"[^\w.-]", "_", last or path.rpartition("/")[2], flags=re.ASCII)[:80]
    return f"{readable}-{hashlib.sha256(path.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class Bucket:
    scheme: str
    bucket: str
    prefix: str
    # A bucket has no revisions. Its current content counts as the default branch.
    revision = DEFAULT_REVISION

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}"

    @property
    def last_segment(self) -> str:
        return self.prefix.rpartition("/")[2] or self.bucket

    @property
    def name(self) -> str:
        """The bucket's name in a cache.

        It has three parts, so that it differs from any repo's id.
        """
        return f"{self.scheme}--{self.bucket}--{_segment_for(self.prefix, self.last_segment)}"


Remote = HubRepo | Bucket
Reference = Folder | Remote


def parse_reference(text: str, revision: str | None = None) -> Reference:
    """Raises WorkerError for a name that is invalid, or that looks like a path which does not
    exist.
    """
    if "\0" in text:
        raise _invalid(f"{text!r} holds a NUL character.", "Remove it.")
    scheme, separator, rest = text.partition("://")
    if separator and scheme.lower() in ("hf", "huggingface"):
        return _hub_repo(rest.strip("/"), revision)
    if separator and scheme.lower() == "file":
        return parse_reference(f"/{rest.lstrip('/')}")
    if separator:
        return _bucket(text, scheme.lower(), rest)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if text and os.path.isdir(path):
        return Folder(_snapshot_in(path, revision or DEFAULT_REVISION))
    if text.lower().endswith(".gguf") or re.fullmatch(r"[\w.-]+/[\w.-]+:\w+", text):
        raise gguf_refusal(text)
    if _looks_like_path(text, path):
        raise _path_not_found(text, path)
    return _hub_repo(text.rstrip("/"), revision)


def _snapshot_in(path: Path, revision: str) -> Path:
    """If `path` is a repo's folder in a Hub cache, returns the snapshot of `revision` in it."""
    if not path.name.startswith("models--") or not is_safe_name(revision):
        return path
    commits = _entries(path / "snapshots")
    named = (read_text(path / "refs" / revision) or revision).strip()
    if named in commits:
        return path / "snapshots" / named
    is_clear = len(commits) == 1 and revision == DEFAULT_REVISION
    return path / "snapshots" / commits[0] if is_clear else path


def gguf_refusal(name: object) -> WorkerError:
    return WorkerError(
        Code.GGUF_UNSUPPORTED,
        f"{name} offers its weights only as GGUF, which this worker does not load.",
        "Use the model's safetensors release; for a small one, its AWQ, GPTQ or FP8 release.",
        Blame.DEPLOYMENT,
    )


def _invalid(message: str, hint: str) -> WorkerError:
    return WorkerError(Code.MODEL_NAME_INVALID, message, hint, Blame.DEPLOYMENT)


def _hub_repo(text: str, revision: str | None) -> HubRepo:
    repo, subfolder = "/".join(text.split("/")[:2]), "/".join(text.split("/")[2:])
    is_repo = _HUB_ID.fullmatch(repo) and "--" not in repo and ".." not in repo and len(repo) <= 193
    if not is_repo or (text != repo and not is_safe_name(subfolder)):
        raise _invalid(
            f"{text!r} is neither a folder nor a Hub id.",
            "Give a Hub id such as org/name, an absolute path, or an s3:// or tos:// URI.",
        )
    revision = revision or DEFAULT_REVISION
    if not is_safe_name(revision):
        raise _invalid(f"{revision!r} is not a revision.", "Give a branch, a tag or a commit.")
    revision = revision.lower() if COMMIT.fullmatch(revision.lower()) else revision
    return HubRepo(repo, revision, subfolder)


def _bucket(text: str, scheme: str, rest: str) -> Bucket:
    bucket, _, prefix = rest.partition("/")
    if scheme not in ("s3", "tos") or not _BUCKET_NAME.fullmatch(bucket) or not rest.isprintable():
        raise _invalid(
            f"{text!r} is not an address that models can be fetched from.",
            "Give s3://bucket/prefix, tos://bucket/prefix, a Hub id or a folder.",
        )
    return Bucket(scheme, bucket, prefix.strip("/"))


def _looks_like_path(text: str, path: Path) -> bool:
    first, _, rest = text.rstrip("/").partition("/")
    if text.startswith(("/", ".", "~")) or (text.endswith("/") and not rest):
        return True
    if "/" in rest:  # if no such folder exists here, it is a subfolder of a Hub repo
        return os.path.isdir(first) or os.path.isdir(f"/{first}/{rest.partition('/')[0]}")
    # "models/lama" beside a folder "models/llama" is a typing slip, not a Hub id.
    return "/" in text and bool(nearest(path.name, _entries(path.parent), _TYPO_CUTOFF))


def _entries(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (OSError, ValueError):
        return []


def _path_not_found(text: str, path: Path) -> WorkerError:
    hint = "Correct the path, or attach the volume that holds it."
    if os.path.isfile(path):
        message, hint = f"{text} is a file, not a model folder.", f"Use its folder, {path.parent}."
    else:
        parent = next(p for p in path.parents if os.path.isdir(p))
        first, *rest = path.relative_to(parent).parts
        entries = _entries(parent)
        listed = ", ".join(entries[:12]) + (", ..." if len(entries) > 12 else "")
        # Only the owner may see the neighbouring folders, because they may belong to other
        # customers.
        neighbours = owner_only(f"It holds: {listed}.") if entries else "It is empty."
        message = f"The folder {text} does not exist: {parent} has no {first}. {neighbours}"
        close = nearest(first, entries, _TYPO_CUTOFF)
        if close:
            guess = owner_only(f"Did you mean {parent.joinpath(close, *rest)}?")
            hint = f"{guess} {hint}"
    return WorkerError(Code.MODEL_PATH_NOT_FOUND, message, hint, Blame.DEPLOYMENT)
