"""How large a model's weights are, whether they are on disk or still to be fetched."""

import json

from vllm_worker.errors import WorkerError
from vllm_worker.store.download.headers import local_header, remote_header
from vllm_worker.store.download.source import NeedsOneStream
from vllm_worker.store.plan import Plan


def weight_sizes(plan: Plan) -> dict[str, int]:
    coming = {file.name: file.size for file in plan.missing}
    return {
        name: path.stat().st_size if (path := plan.files.path(name)) else coming.get(name, 0)
        for name in plan.findings.weights
    }


def float32_share(plan: Plan) -> float | None:
    """The share of 32-bit floats in the largest shard, by its header. None if it has none."""
    sizes = weight_sizes(plan)
    try:
        header = json.loads(header_of(plan, max(sizes, key=sizes.__getitem__))[8:])
        header.pop("__metadata__", None)
        spans = [(t["dtype"], t["data_offsets"][1] - t["data_offsets"][0]) for t in header.values()]
        return float(sum(n for dtype, n in spans if dtype == "F32") / sum(n for _, n in spans))
    except (
        WorkerError,
        NeedsOneStream,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
    ):
        return None


def header_of(plan: Plan, name: str) -> bytes:
    if path := plan.files.path(name):
        return local_header(path)
    assert plan.source and plan.listing
    return remote_header(plan.source, plan.listing.files[name], plan.listing.commit)
