"""Settle which revision to use, what is on disk and what must be fetched. Writes nothing."""

from dataclasses import dataclass, replace
from pathlib import Path

from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.cached import CachedRepo
from vllm_worker.store.check import check_files
from vllm_worker.store.fileset import Copy, FileSet, scan
from vllm_worker.store.listing import Listing, RemoteFile
from vllm_worker.store.needs import Findings, Needs, describe_faults, faults_error
from vllm_worker.store.origin import check_same_weights
from vllm_worker.store.places import Places
from vllm_worker.store.reference import COMMIT, Folder, HubRepo, Reference, Remote, gguf_refusal
from vllm_worker.store.selection import follow_index, only_gguf, select_files
from vllm_worker.store.source import Access, Source
from vllm_worker.store.weights import is_weight


def open_source(remote: Remote, access: Access) -> Source:
    if not isinstance(remote, HubRepo):
        from vllm_worker.store.bucket import BucketSource

        return BucketSource(remote, access)
    if access.offline:
        raise WorkerError(
            "model_not_cached",
            f"{remote} at revision {remote.revision} is in no cache, and offline mode is on.",
            "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or run `vllm-worker fetch` first.",
            Blame.DEPLOYMENT,
        )
    from vllm_worker.store.hub import HubSource

    return HubSource(remote, access)


@dataclass
class _State:
    commit: str | None
    files: FileSet
    findings: Findings


class Plan:
    def __init__(
        self, reference: Reference, needs: Needs, places: Places, origin: Remote | None = None
    ) -> None:
        self.reference, self.needs, self._places = reference, needs, places
        self.remote: Remote | None
        self.source: Source | None = None
        self.listing: Listing | None = None  # set once the source has been asked
        self.followed = False  # whether the source told us what the revision means today
        self.missing: list[RemoteFile] = []
        self.obstacle: WorkerError | None = None  # why the source could not help
        self._ambiguous: list[str] = []
        self._own: list[Copy] = []
        if isinstance(reference, Folder):
            self.remote = origin or reference.snapshot_of
            self._own = [Copy("folder", reference.path, scan(reference.path), pristine=False)]
        else:
            self.remote = reference
        self._adopt(self._checked(None, FileSet(self._own)))
        own = self.findings
        self._wants_weights = not own.weights or any(is_weight(f.name) for f in own.faults)
        if self._own and (not own.faults or own.refused):
            self.remote = None
        elif self.remote:
            self._choose_cached(CachedRepo(places, self.remote))

    def consult_source(self, access: Access, refresh: bool) -> None:
        """Ask the Hub or the bucket, but only if what lies on disk does not do."""
        if not self.remote:
            return
        refresh = refresh and not COMMIT.fullmatch(self.remote.revision)
        if self.commit and not refresh and (self.findings.refused or not self.findings.faults):
            return
        try:
            self.source = open_source(self.remote, access)
            self.listing = self._list(self.source, self.remote, refresh)
        except WorkerError as error:
            self.obstacle = error
            return
        if self.needs.weights and self._wants_weights and only_gguf(self.listing.files):
            raise gguf_refusal(self.remote)
        self.look_again()
        self._refuse_to_mix()

    def look_again(self) -> None:
        assert self.remote and self.listing
        cached = CachedRepo(self._places, self.remote)
        self._adopt(self._state_at(cached, self.listing.commit))
        self.missing = self._still_missing(self.listing)

    def check_with_promises(self) -> None:
        """Find the faults that will remain once the missing files have come."""
        if self.missing:
            promised = [file.name for file in self.missing]
            files = FileSet(self.files.copies, sizes=self.files.sizes, promised=promised)
            self.findings = self._checked(self.commit, files).findings

    def error(self) -> WorkerError | None:
        """Why the engine cannot be started on the files as they are now."""
        faults, obstacle = self.findings.blocking, self.obstacle
        if not faults:
            return None
        if self.needs.weights and self._own and only_gguf(self.files.names):
            return gguf_refusal(self.reference)
        if obstacle and self._ambiguous:
            message = f"The caches hold {self.remote} at {' and '.join(self._ambiguous)}, with no"
            message += f" ref to say which is meant. {obstacle.code}: the source cannot be asked."
            hint = "Set the revision (MODEL_REVISION) to one of these commits."
            return WorkerError("revision_ambiguous", message, hint, obstacle.blame)
        if obstacle and not self.files.copies:
            return obstacle
        if obstacle and not self.findings.refused:
            return self._cannot_complete(obstacle)
        if self._own:
            return faults_error(
                self._folder_subject(), faults, self._folder_hint(), Blame.DEPLOYMENT
            )
        hint = "The source itself is at fault: use another revision or repo, or upload the file."
        subject = f"{self.reference} at {self.commit} cannot be used"
        if not self.listing:
            hint = "Missing files are fetched once the other faults are mended."
        return faults_error(subject, faults, hint, Blame.DEPLOYMENT)

    def _cannot_complete(self, obstacle: WorkerError) -> WorkerError:
        places = " and ".join(str(copy.folder) for copy in self.files.copies)
        offline = obstacle.code == "model_not_cached"
        message = f"The copy of {self.reference} in {places} is incomplete:\n"
        message += f"{describe_faults(self.findings.blocking)}\nIt cannot be completed: "
        message += "offline mode is on." if offline else obstacle.message
        if obstacle.blame is Blame.DEPLOYMENT and not offline:
            return WorkerError(obstacle.code, message, obstacle.hint, obstacle.blame)
        # Another host's cache may be whole. A folder is the same everywhere.
        blame = obstacle.blame if self._own else Blame.HOST
        return WorkerError("model_incomplete", message, obstacle.hint, blame)

    def _folder_subject(self) -> str:
        names, subject = self._own[0].names, f"{self.reference} cannot be used"
        lacks_code = any(fault.name.endswith(".py") for fault in self.findings.blocking)
        if lacks_code and all(name.endswith((".json", ".safetensors")) for name in names):
            subject += ". It holds only .json and .safetensors files, so a download filter"
            subject += " probably dropped the rest"
        return subject

    def _folder_hint(self) -> str:
        names, folder = self._own[0].names, self._own[0].folder
        nested = sorted(name for name in names if name.endswith("/config.json"))
        if nested and "config.json" not in names and not self.findings.weights:
            return f"Did you mean {(folder / nested[0]).parent}?"
        if any("Git LFS" in fault.problem for fault in self.findings.blocking):
            return "Run `git lfs pull` in the folder, or set MODEL_ORIGIN to where it came from."
        if self.remote:
            return f"{self.remote} cannot supply that either: correct MODEL_ORIGIN, or copy it in."
        if self.needs.role != "model":
            return "Copy the files in."
        return "Set MODEL_ORIGIN to the repo or bucket it came from, or copy the files in."

    def _checked(self, commit: str | None, files: FileSet) -> _State:
        return _State(commit, files, check_files(files, self.needs, self.reference.name))

    def _adopt(self, state: _State) -> None:
        self.commit, self.files, self.findings = state.commit, state.files, state.findings

    def _state_at(self, cached: CachedRepo, commit: str) -> _State:
        copies, sizes = cached.copies(commit), cached.sizes(commit)
        if self.listing:
            sizes = {name: file.size for name, file in self.listing.files.items()}
        if not self._wants_weights:
            # The origin's weights must not displace, or be loaded along with, the folder's own.
            copies = [replace(c, names=frozenset(filter(_not_weights, c.names))) for c in copies]
        files = FileSet([*self._own, *copies], sizes=sizes, absent=cached.absent(commit))
        return self._checked(commit, files)

    def _choose_cached(self, cached: CachedRepo) -> None:
        named = []
        for commit in filter(cached.copies, cached.named_commits()):
            named.append(self._state_at(cached, commit))
            if not named[-1].findings.faults:
                break
        unnamed = []
        if all(state.findings.blocking for state in named):
            unnamed = [
                self._state_at(cached, c) for c in cached.unnamed_commits() if cached.copies(c)
            ]
        usable = [state for state in named if not state.findings.blocking]
        guesses = [state for state in unnamed if not state.findings.blocking]
        if len(guesses) > 1:
            self._ambiguous = [str(state.commit) for state in guesses]
        elif usable or guesses:
            self._adopt((usable or guesses)[0])
        else:
            # A snapshot named after its branch has no commit at which it could be completed.
            partial = [state for state in named if COMMIT.fullmatch(state.commit or "")]
            if partial := partial or (unnamed if len(unnamed) == 1 else []):
                self._adopt(max(partial, key=lambda state: len(state.files.names)))
        self._refuse_to_mix()

    def _list(self, source: Source, remote: Remote, refresh: bool) -> Listing:
        if self.commit and COMMIT.fullmatch(self.commit) and not refresh:
            try:
                listing = source.list(self.commit)
                self.followed = listing.commit != self.commit
                return listing
            except WorkerError as error:
                # A squashed history loses the cached commit. The branch is then fetched anew.
                if error.code != "revision_not_found" or self.commit == remote.revision:
                    raise
        self.followed = True
        return source.list(remote.revision)

    def _still_missing(self, listing: Listing) -> list[RemoteFile]:
        needs = self.needs if self._wants_weights else replace(self.needs, weights=False)
        chosen = select_files(listing, needs, prefer=[self.findings.weight_format])
        names = {file.name for file in follow_index(chosen, listing, self.files, needs)}
        # Whatever the check asks for by name is fetched, even if no rule above would choose it.
        asked_for = {fault.name for fault in self.findings.faults if not is_weight(fault.name)}
        names |= asked_for & listing.files.keys()
        return [listing.files[name] for name in sorted(names) if self.files.problem(name)]

    def _refuse_to_mix(self) -> None:
        if self._own and self._wants_weights and self.commit:
            check_same_weights(self.files, f"{self.remote} at {self.commit}", self._proof)

    def _proof(self, name: str, path: Path) -> bool | None:
        if self.source and self.listing and name in self.listing.files:
            return self.source.matches(self.listing.files[name], path)
        return None


def _not_weights(name: str) -> bool:
    return not is_weight(name) and not name.endswith(".index.json")
