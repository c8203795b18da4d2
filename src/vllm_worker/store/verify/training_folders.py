"""Recognises the output folders of training tools, and finds the model in them."""

import posixpath
import re
from collections.abc import Collection

from vllm_worker.codes import Code
from vllm_worker.store.needs import Fault

_PER_RANK = {
    r"model_world_size_\d+_rank_\d+\.pt": "verl's `python -m verl.model_merger merge`",
    r"pytorch_model_fsdp(_\d+)?(_rank\d+)?\.bin|.*\.distcp": "`accelerate merge-weights`",
    r".*mp_rank_\d+_model_states\.pt": "the zero_to_fp32.py that DeepSpeed left there",
}
_MODEL_FILE = re.compile(r"(adapter_|pytorch_|ft-)?model[\w.-]*\.(safetensors|bin)")
_STEP = re.compile(r"(checkpoint|ckpt|step|epoch|iter)\D?(\d+)")
_FINISHED = re.compile(r"merged|final|export")


def nested_model(names: Collection[str]) -> str | None:
    """Returns the subfolder with a finished model, or else the one with the latest checkpoint."""
    holders = {posixpath.dirname(n) for n in names if _MODEL_FILE.fullmatch(posixpath.basename(n))}
    configs = ("config.json", "adapter_config.json")
    folders = [f for f in sorted(holders) if f and any(f"{f}/{name}" in names for name in configs)]

    def merit(folder: str) -> tuple[bool, list[int]]:
        return bool(_FINISHED.search(folder)), [int(step) for _, step in _STEP.findall(folder)]

    return max(folders, key=merit, default=None)


def is_run(folder: str) -> bool:
    """Whether the subfolder's name is one that training tools use."""
    return bool(_STEP.search(folder) or _FINISHED.search(folder) or "checkpoint" in folder)


def unmerged_shards(names: Collection[str]) -> Fault | None:
    """Detects a checkpoint that has one file for each GPU, and names the tool that merges it."""
    for pattern, tool in _PER_RANK.items():
        shards = sorted(n for n in names if re.fullmatch(pattern, posixpath.basename(n)))
        if shards:
            problem = "is one rank's part of a sharded training checkpoint, which vLLM cannot read"
            hint = f"Merge the parts into one model with {tool}, and serve the result."
            return Fault(shards[0], problem, Code.WEIGHTS_UNUSABLE, hint)
    return None
