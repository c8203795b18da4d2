"""Ensures that a folder's missing weights are taken only from the very same model."""

from collections.abc import Callable
from pathlib import Path

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.verify.damage import find_damage
from vllm_worker.store.verify.fileset import FileSet
from vllm_worker.store.verify.weights import TRAINING_STATE, is_weight
from vllm_worker.store.view import fingerprint


def check_same_weights(
    files: FileSet, origin: str, proof: Callable[[str, Path], bool | None]
) -> None:
    """Raises WorkerError if a weight file in the folder differs from the origin's.

    The first copy in `files` is the folder. `proof` compares a file with the origin's checksum.
    """
    own, *cached = files.copies
    kept = {
        name: (own.folder / name).stat().st_size
        for name in own.names
        if is_weight(name) and not TRAINING_STATE.fullmatch(name) and files.holder(name) is own
    }
    differing = [name for name, size in kept.items() if (files.sizes or {}).get(name, size) != size]
    for copy in cached:
        for name in copy.names.intersection(kept):
            ours, theirs = own.folder / name, copy.folder / name
            sound = not find_damage(name, theirs)
            if sound and fingerprint({name: ours}) != fingerprint({name: theirs}):
                differing.append(name)
    # A fine-tune has the same file sizes as its base model, so one shard is hashed in full.
    shared = [name for name in kept if files.source_has(name)]
    if shared and not differing:
        smallest = min(shared, key=lambda name: (kept[name], name))
        differing = [smallest] if proof(smallest, own.folder / smallest) is False else []
    if differing:
        raise WorkerError(
            Code.ORIGIN_MISMATCH,
            f"{own.folder} lacks weights, but its {min(differing)} differs from that of {origin},"
            " so the two cannot be combined.",
            "Set MODEL_ORIGIN and MODEL_REVISION to exactly what the folder was copied from.",
            Blame.DEPLOYMENT,
        )
