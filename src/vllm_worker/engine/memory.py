"""What a start gives up when the GPU's memory runs out."""

from collections.abc import Mapping
from typing import Any

from vllm_worker.errors import WorkerError

_FEW_SEQUENCES = 32
# Above this, vLLM captures a graph for every eighth batch size.
_GRAPH_STRIDE = 8
SAVINGS = ("max_num_seqs", "enforce_eager")


class GpuInUse(WorkerError):
    """Another process holds the memory, so no flag of ours is to blame."""


class TooManySequences(WorkerError):
    """A model with recurrent layers needs one block of cache for each sequence it may run."""

    most = 0


def next_savings(
    error: WorkerError, tried: Mapping[str, Any], chosen: Mapping[str, Any]
) -> dict[str, Any]:
    """What to change in the flags that were `tried`. Those that the owner has `chosen` stand."""
    if error.code != "out_of_memory" or isinstance(error, GpuInUse):
        return {}
    if "max_num_seqs" not in chosen:
        if isinstance(error, TooManySequences):
            return {"max_num_seqs": error.most // _GRAPH_STRIDE * _GRAPH_STRIDE or error.most}
        if tried.get("max_num_seqs", _FEW_SEQUENCES + 1) > _FEW_SEQUENCES:
            return {"max_num_seqs": _FEW_SEQUENCES}
    if "enforce_eager" not in chosen and not tried.get("enforce_eager"):
        return {"enforce_eager": True}
    return {}
