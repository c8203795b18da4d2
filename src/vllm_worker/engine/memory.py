"""Which flags to change for the next attempt, after a start has run out of GPU memory."""

from collections.abc import Mapping
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.vllm_facts.flag_names import FlagName

_FEW_SEQUENCES = 32
# Above this, vLLM captures a graph for every eighth batch size.
_GRAPH_STRIDE = 8


class GpuInUse(WorkerError):
    """Another process holds the memory, so no flag of ours is to blame."""


class TooManySequences(WorkerError):
    """A model with recurrent layers needs one block of cache for each sequence it may run."""

    most = 0


def next_savings(
    error: WorkerError, tried: Mapping[str, Any], chosen: Mapping[str, object]
) -> dict[str, Any]:
    """What to change in the flags that were `tried`. Those that the owner has `chosen` stand."""
    if error.code != Code.OUT_OF_MEMORY or isinstance(error, GpuInUse):
        return {}
    if FlagName.MAX_NUM_SEQS not in chosen:
        if isinstance(error, TooManySequences):
            return {
                FlagName.MAX_NUM_SEQS: error.most // _GRAPH_STRIDE * _GRAPH_STRIDE or error.most
            }
        if tried.get(FlagName.MAX_NUM_SEQS, _FEW_SEQUENCES + 1) > _FEW_SEQUENCES:
            return {FlagName.MAX_NUM_SEQS: _FEW_SEQUENCES}
    if FlagName.ENFORCE_EAGER not in chosen and not tried.get(FlagName.ENFORCE_EAGER):
        return {FlagName.ENFORCE_EAGER: True}
    return {}
