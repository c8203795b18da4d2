"""The one policy for a failed start: whether to try again, when, and with what changed.

"Savings" are flags that make the engine need less memory, such as a lower MAX_NUM_SEQS.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from vllm_worker.codes import Code
from vllm_worker.engine.memory import TooManySequences, next_savings
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.startup.compile_cache.cache import StartupCache
from vllm_worker.startup.models.file_state import Inputs
from vllm_worker.store.audit import MENDING_ROUNDS, ChangedFiles
from vllm_worker.vllm_facts.flag_names import FlagName

logger = logging.getLogger(__name__)

HOST_PAUSES = (1.0, 4.0)
# Neither the start-up cache nor starting before the download ends can cause these faults.
# Trying again without them would only cost time.
_NO_SHORTCUTS_FAULT = {
    Code.ADAPTER_UNUSABLE,
    Code.MAX_MODEL_LEN_TOO_LARGE,
    Code.INVALID_SETTINGS,
    Code.UNSUPPORTED_ARCHITECTURE,
    Code.GPU_UNAVAILABLE,
    Code.OUT_OF_MEMORY,
    Code.PACKAGE_MISSING,
}
# The faults with no known cause. vLLM runs other kernels when it does not compile.
_MAY_NEED_COMPILING = {Code.ENGINE_START_FAILED, Code.HOST_FAULT, Code.NOT_A_NUMBER}


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What an engine is about to be started with."""

    flags: dict[str, object]
    chosen: Mapping[str, object]  # the flags that the owner set, which are never changed
    gpu_bytes: list[int]
    model_identity: str
    inputs: Inputs  # shows any change to a file, where the identity has only samples
    cache: StartupCache
    cache_state: str
    is_early: bool  # the weights are still arriving

    @property
    def subject(self) -> list[object]:
        """The key of the start-up cache's note on the savings that this launch needs."""
        return ["savings", self.flags, self.gpu_bytes]


class Recovery:
    def __init__(self) -> None:
        self.lasting_fault: WorkerError | None = None
        self.may_start_early = True
        self.has_failed_uncompiled = False
        self._is_uncompiled = False
        self._savings: dict[str, object] | None = None
        self._launch: Launch | None = None
        self._has_doubted_cache = False
        self._mendings = 0
        self._refused: tuple[dict[str, object], Inputs, WorkerError] | None = None

    def flags_for(self, launch: Launch) -> dict[str, object]:
        """The flags with the savings so far. If the same launch was refused, raises that again."""
        if self._savings is None:
            self._savings = _savings_in(launch.cache.recall(launch.subject))
            if self._savings:
                logger.warning("memory ran out for an earlier worker with these settings")
        flags = launch.flags | self._savings
        if self._refused and self._refused[:2] == (flags, launch.inputs):
            raise self._refused[2]
        if self._savings:
            logger.warning("memory ran out, so this start uses %s", self._savings)
        self._launch = launch
        return flags

    def note_uncompiled(self) -> None:
        """This launch goes without torch.compile, and the owner did not ask for that."""
        self._is_uncompiled = True

    def check_files(self, check: Callable[[], object]) -> None:
        """If `check` raises, the files made the engine fail, so the launch is not blamed."""
        launch, self._launch = self._launch, None
        check()
        self._launch = launch

    def note_success(self) -> None:
        launch, self._launch = self._launch, None
        if launch and launch.cache_state == "skipped":
            logger.warning("start-up cache set aside, as the start succeeded without it")
            launch.cache.settle_doubt(launch.model_identity, is_bad=True)
        if launch and self._savings:
            launch.cache.remember(launch.subject, self._savings)

    def pause_after(self, error: WorkerError, pauses: Iterator[float], *, alone: bool) -> float:
        """Returns the seconds until the next attempt, or raises the error that ends the start.

        `pauses` are those left for faults of the host. Nodes that are not `alone` must keep the
        same flags, and can only start again together.
        """
        launch, self._launch = self._launch, None
        is_uncompiled, self._is_uncompiled = self._is_uncompiled, False
        if isinstance(error, ChangedFiles) and self._mendings < MENDING_ROUNDS:
            self._mendings += 1
            logger.warning("%s Starting again with a sound copy, if one can be had.", error.message)
            return 0
        if launch and launch.is_early and error.code not in _NO_SHORTCUTS_FAULT:
            logger.warning("starting again once the weights are whole, in case that was the cause")
            self.may_start_early = False
            return 0
        if launch and is_uncompiled and error.code in _MAY_NEED_COMPILING:
            logger.warning("starting again with torch.compile, in case its lack was the cause")
            self.has_failed_uncompiled = True
            return 0
        if launch:
            if self._doubt_cache(error, launch):
                if alone:
                    return 0
            elif isinstance(error, TooManySequences) and FlagName.MAX_NUM_SEQS in launch.chosen:
                # As with a context that was set too long, only the owner can mend it.
                error = error.copy(blame=Blame.DEPLOYMENT)
            tried = launch.flags | (self._savings or {})
            if error.blame is Blame.DEPLOYMENT:
                self._refused = (tried, launch.inputs, error)
            elif alone:
                savings = next_savings(error, tried, launch.chosen)
                self._savings = {**(self._savings or {}), **(savings or {})}
                if savings and isinstance(error, TooManySequences):
                    return 0
        pause = next(pauses, None) if error.blame is Blame.HOST else None
        if pause is not None:
            logger.warning("start failed, trying again in %g s. %s", pause, error)
            return pause
        if error.blame is Blame.DEPLOYMENT and not alone:
            self.lasting_fault = error  # the other nodes exit, so there is no checking again
        if launch and launch.cache_state == "skipped":
            launch.cache.settle_doubt(launch.model_identity, is_bad=False)
        self._has_doubted_cache = False
        raise error

    def _doubt_cache(self, error: WorkerError, launch: Launch) -> bool:
        is_warm = launch.cache_state in ("hit", "local")
        if self._has_doubted_cache or not is_warm or error.code in _NO_SHORTCUTS_FAULT:
            return False
        logger.warning("the next start goes without the start-up cache, in case that was the cause")
        launch.cache.doubt(launch.model_identity)
        self._has_doubted_cache = True
        return True


def _savings_in(note: Mapping[str, object]) -> dict[str, object]:
    """A note comes from shared storage, so only values that a worker could write are taken."""
    savings: dict[str, object] = {}
    sequences = note.get(FlagName.MAX_NUM_SEQS)
    if type(sequences) is int and sequences > 0:
        savings[FlagName.MAX_NUM_SEQS] = sequences
    if note.get(FlagName.ENFORCE_EAGER) is True:
        savings[FlagName.ENFORCE_EAGER] = True
    return savings
