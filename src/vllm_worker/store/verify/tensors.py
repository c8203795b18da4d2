"""Compares the tensor names and shapes in the safetensors headers with the model's config."""

import re
from collections.abc import Iterable, Mapping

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
    """Detects the empty tensors that DeepSpeed ZeRO-3 saves if the weights are not gathered."""
    empty = [key for key, shape in shapes.items() if shape == [0] and key.endswith(".weight")]
    if not empty:
        return None
    problem = f"has {len(empty)} empty tensors, such as {empty[0]}: it was saved under DeepSpeed"
    hint = "Run the checkpoint's zero_to_fp32.py, or save again with "
    hint += "stage3_gather_16bit_weights_on_model_save."
    return unusable(name, f"{problem} ZeRO-3 without gathering the weights", hint)


def check_tensors(files: FileSet, needs: Needs, findings: Findings) -> None:
    """Adds faults for weights that contradict the config, and repairs an outdated `vocab_size`."""
    if not findings.weights:
        return
    first = findings.weights[0]
    shapes = files.shapes(first)
    if not shapes:
        return
    fault = find_placeholders(first, shapes) or _find_wrapper(first, shapes)
    if fault:
        findings.faults.append(fault)
        return
    config = {**findings.config, **needs.hf_overrides}
    if "auto_map" in config or needs.role != "model" or not needs.config:
        return
    stated_depth = config.get("num_hidden_layers")
    depth = stated_depth if isinstance(stated_depth, int) else 0
    key_shards = _shards_named_by_index(files, findings, depth)
    parts = {
        name: files.shapes(name)
        for name in (findings.weights if key_shards is None else key_shards)
    }
    homes = {key: name for name, part in parts.items() for key in part}
    shapes = {key: shape for part in parts.values() for key, shape in part.items()}
    embedding = shapes.get(_EMBEDDING, [])
    if not all(parts.values()) or len(embedding) != 2:
        return
    found: dict[str, tuple[str, int]] = {"hidden_size": (_EMBEDDING, embedding[1])}
    is_packed = "quantization_config" in config or "compression_config" in config
    down = shapes.get(_DOWN, [])
    if len(down) == 2 and not is_packed and down[0] == embedding[1]:
        found["intermediate_size"] = (_DOWN, down[1])
    layers = _count_layers(shapes, depth) if key_shards is None else depth
    if 0 < layers < depth:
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


def _is_stated(config: Mapping[str, object], field: str, size: int) -> bool:
    """Whether the config has `size` under `field` or a similar key, such as
    `dense_intermediate_size`.
    """
    for key, value in config.items():
        values = value if isinstance(value, list) else [value]
        if re.search(_KEYS_OF_A_SORT[field], key) and size in values:
            return True
    return False


def find_missing_head(
    files: FileSet, findings: Findings, config: Mapping[str, object]
) -> Fault | None:
    """Detects a missing lm_head, where the tensor names alone prove it.

    This only makes the error come early. The engine later checks every parameter of every model.
    """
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
    """Returns only the shards with the tensors to compare, to save reads on a network volume.

    Returns None unless there is an index that lists every layer. All headers must then be read.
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
