"""Translates paths that were copied from a RunPod pod, and checks the entries of LORA_SOURCES."""

import os
import re
from pathlib import Path
from typing import Any

from vllm_worker.settings.draft import Draft
from vllm_worker.settings.values import BadValue
from vllm_worker.vllm_facts.flag_names import FlagName

_POD_MOUNT = "/workspace/"
_HUB_PATTERN = re.compile(r"[\w.*?-]+(/[\w.*?-]+)+", re.ASCII)


def on_this_mount(path: str, base_path: Path) -> str:
    """Moves a path from /workspace to `base_path`, if it exists only there.

    RunPod mounts the same volume at /workspace in a pod, and at BASE_PATH in a serverless worker.
    """
    moved = base_path / path.removeprefix(_POD_MOUNT).lstrip("/")
    is_moved = path.startswith(_POD_MOUNT) and not os.path.exists(path) and os.path.exists(moved)
    return str(moved) if is_moved else path


def follow_pod_paths(draft: Draft, own: dict[str, Any], base_path: Path) -> None:
    def follow(path: str) -> str:
        found = on_this_mount(path, base_path)
        if found != path:
            draft.warnings.append(f"{path} is a pod's path. Here it is {found}, which is used.")
        return found

    for name in (FlagName.MODEL, FlagName.TOKENIZER, FlagName.HF_CONFIG_PATH):
        draft.refine(name, follow)
    draft.refine(
        FlagName.LORA_MODULES, lambda adapters: [a | {"path": follow(a["path"])} for a in adapters]
    )
    if "lora_sources" in own:
        own["lora_sources"] = list(map(follow, own["lora_sources"]))
    if "lora_base_model" in own:
        own["lora_base_model"] = follow(own["lora_base_model"])


def lora_source(text: str) -> str:
    if text.startswith(("/", ".", "~")):
        return os.path.abspath(os.path.expanduser(text))
    if re.fullmatch(r"(s3|tos)://\w[^*?]*", text):
        return text.rstrip("/")
    pattern = re.sub(r"^(hf://|https://huggingface\.co/)", "", text)
    if _HUB_PATTERN.fullmatch(pattern):
        return pattern
    raise BadValue(
        "must list absolute folders, Hub patterns such as acme/*, or s3:// or tos:// prefixes"
    )
