"""Checks the tensors that the weights' headers describe against the model's config."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.store.needs import Fault, Findings, Needs
from vllm_worker.store.verify.fileset import FileSet
from vllm_worker.store.verify.repairs import repair_config

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_EMBEDDING, _DOWN = "model.embed_tokens.weight", "model.layers.0.mlp.down_proj.weight"
_BODY = re.compile(r"model\.(embed_tokens|layers|norm)\.")
_INDEX = "model.safetensors.index.json"
_KEYS_OF_A_SORT = {
    "hidden_size": "hidden_size|embed|d_model",
    "intermediate_size": "intermediate|ffn|mlp",
    "num_hidden_layers": "^n.*layer",
    "vocab_size": "vocab|embedding_size",
}
_WRAPPED = {
    "_orig_mod.": ("torch.compile", "Save `model._orig_mod` instead."),
    "module.model.": ("DistributedDataParallel", "Save `model.module` instead."),
    "base_model.model.": ("PEFT, unmerged", "Save what `model.merge_and_unload()` returns."),
}


def unusable(name: str, problem: str, hint: str) -> Fault:
    return Fault(name, problem, Code.WEIGHTS_UNUSABLE, hint)


def find_placeholders(name: str, shapes: Mapping[str, list[int]]) -> Fault | None:
    empty = [key for key, shape in shapes.items() if shape == [0] and key.endswith(".weight")]
    if not empty:
        return None
    problem = f"has {len(empty)} empty tensors, such as {empty[0]}: it was saved under DeepSpeed"
    hint = "Run the checkpoint's zero_to_fp32.py, or save again with "
    hint += "stage3_gather_16bit_weights_on_model_save."
    return unusable(name, f"{problem} ZeRO-3 without gathering the weights", hint)


def check_tensors(files: FileSet, needs: Needs, findings: Findings) -> None:
    if not findings.weights or not (shapes := files.shapes(first := findings.weights[0])):
        return
    if fault := find_placeholders(first, shapes) or _find_wrapper(first, shapes):
        findings.faults.append(fault)
        return
    config = {**findings.config, **needs.hf_overrides}
    if "auto_map" in config or needs.role != "model" or not needs.config:
        return
    depth = config["num_hidden_layers"] if isinstance(config.get("num_hidden_layers"), int) else 0
    telling = _shards_named_by_index(files, findings, depth)
    parts = {
        name: files.shapes(name) for name in (findings.weights if telling is None else telling)
    }
    homes = {key: name for name, part in parts.items() for key in part}
    shapes = {key: shape for part in parts.values() for key, shape in part.items()}
    if not all(parts.values()) or len(embedding := shapes.get(_EMBEDDING, [])) != 2:
        return
    found: dict[str, tuple[str, Any]] = {"hidden_size": (_EMBEDDING, embedding[1])}
    is_packed = "quantization_config" in config or "compression_config" in config
    if len(down := shapes.get(_DOWN, [])) == 2 and not is_packed and down[0] == embedding[1]:
        found["intermediate_size"] = (_DOWN, down[1])
    if telling is None and 0 < (layers := _count_layers(shapes, depth)) < depth:
        found["num_hidden_layers"] = (_EMBEDDING, layers)
    hint = "Use the config.json that was saved with these weights."
    faults = [
        unusable(homes[key], f"has {size} for {field}, but config.json has {config[field]}", hint)
        for field, (key, size) in found.items()
        if isinstance(config.get(field), int)
        and not is_packed
        and not _is_stated(config, field, size)
    ]
    findings.faults += faults
    is_resized = "vocab_size" in config and not _is_stated(config, "vocab_size", embedding[0])
    if is_resized and not (faults or is_packed or "vocab_size" in needs.hf_overrides):
        repair_config(findings, "vocab_size", embedding[0], "but the embeddings were resized")


def _is_stated(config: Mapping[str, Any], field: str, size: int) -> bool:
    """Under any key of that sort, as a family may have `dense_intermediate_size`, say."""
    for key, value in config.items():
        values = value if isinstance(value, list) else [value]
        if re.search(_KEYS_OF_A_SORT[field], key) and size in values:
            return True
    return False


def find_missing_head(
    files: FileSet, findings: Findings, config: Mapping[str, Any]
) -> Fault | None:
    """Where the names alone show it. The engine checks every parameter of every model."""
    is_causal = "ForCausalLM" in str(config.get("architectures")) and "auto_map" not in config
    if config.get("tie_word_embeddings") is not False or not is_causal:
        return None
    listed = files.mapping(_INDEX).get("weight_map") if _INDEX in findings.used else None
    if isinstance(listed, dict) and not all(map(_BODY.match, listed)):
        return None
    names: set[str] = set()
    for file in findings.weights:
        shapes = files.shapes(file)
        if not shapes or not all(map(_BODY.match, shapes)):
            return None
        names |= shapes.keys()
    if _EMBEDDING not in names:
        return None
    problem = "has tie_word_embeddings false, but the weights have no lm_head"
    hint = "If the head is the embeddings, set tie_word_embeddings to true in config.json. "
    hint += "Otherwise save the whole model again. For embeddings alone, set RUNNER=pooling."
    return unusable("config.json", problem, hint)


def _shards_named_by_index(files: FileSet, findings: Findings, depth: int) -> set[str] | None:
    """Those with the tensors to compare, since on a network volume each header is a round trip.

    None unless an index vouches for every layer.
    """
    homes = files.mapping(_INDEX).get("weight_map") if _INDEX in findings.used else None
    if not isinstance(homes, dict) or _count_layers(homes, depth) < depth:
        return None
    return {name for name in findings.weights if name in (homes.get(_EMBEDDING), homes.get(_DOWN))}


def _count_layers(tensors: Iterable[str], enough: int) -> int:
    layers: set[int] = set()
    for match in filter(None, map(_LAYER.search, tensors)):
        layers.add(int(match[1]))
        if len(layers) >= enough:
            break
    return len(layers)


def _find_wrapper(name: str, shapes: Mapping[str, list[int]]) -> Fault | None:
    for prefix, (wrapper, hint) in _WRAPPED.items():
        if all(key.startswith(prefix) for key in shapes):
            return unusable(name, f"was saved from inside {wrapper}: names start {prefix}", hint)
    return None
