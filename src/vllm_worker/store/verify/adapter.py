"""Tells an adapter from a model, and a usable adapter from a broken one."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.store.needs import Fault
from vllm_worker.store.verify.fileset import FileSet
from vllm_worker.store.verify.tensors import LAYER, PLAIN_TYPES, find_placeholders
from vllm_worker.store.verify.weights import NOT_THE_MODEL, is_weight

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MERGE = "Merge the adapter into its base model, and serve that."
_PART = re.compile(r"(?:base_model\.model\.)?(.*)\.(\w+)\.lora_([AB])\.weight")
_OTHER_TOWER = re.compile(r"vis(ual|ion)|audio|projector|encoder|experts")
# The field of the base's config that each side of a module must agree with.
_INPUTS = dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), "hidden_size")
_OUTPUTS = dict.fromkeys(("o_proj", "down_proj"), "hidden_size")
_PLAIN_INPUTS = {"down_proj": "intermediate_size"}
_PLAIN_OUTPUTS = dict.fromkeys(("gate_proj", "up_proj"), "intermediate_size")
_PACKAGING = re.compile(
    r"^meta|unsloth|bnb|[48]bit|awq|gptq|(nv|mx)?fp[48]|int[48]|w\d+a\d+|bf16|dynamic|quantized|hf$"
)


def is_adapter(files: FileSet) -> bool:
    """Trainers often leave the base's config.json beside one, so the weights decide."""
    names = {name for name in (*files.names, *(files.sizes or ())) if "/" not in name}
    has_model = any(is_weight(name) and not NOT_THE_MODEL.fullmatch(name) for name in names)
    return CONFIG in names and not has_model and not any(".index." in name for name in names)


def rank_of(config: Mapping[str, Any]) -> int:
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    return max((rank for rank in ranks if isinstance(rank, int)), default=0)


def is_same_base(named: str, served: str) -> bool:
    """Mirrors and quantised releases of one model count as that model."""

    def core(name: str) -> str:
        return re.sub(r"[\W_]", "", _PACKAGING.sub("", name.rpartition("/")[2].lower()))

    return core(named) == core(served)


def broken(name: str, problem: str, hint: str = _MERGE) -> Fault:
    return Fault(name, problem, Code.ADAPTER_UNUSABLE, hint)


def adapter_faults(files: FileSet, base: Mapping[str, Any]) -> Iterator[Fault]:
    """`base` is the config of the model that it is to be served on, if that is known."""
    if not files.path(CONFIG):
        return
    config = files.mapping(CONFIG)
    if (kind := str(config.get("peft_type", "LORA")).upper()) != "LORA":
        yield broken(CONFIG, f"is of the type {kind[:40]}, and vLLM serves only LoRA")
    elif rank_of(config) < 1:
        yield broken(CONFIG, "has no rank `r`", "Save the adapter again with PEFT.")
    elif config.get("use_dora"):
        yield broken(CONFIG, "is of a DoRA adapter, which vLLM does not serve")
    elif whole := sorted(_names(config.get("modules_to_save")) - {"classifier", "score"}):
        yield broken(CONFIG, f"replaces whole modules ({', '.join(whole)}), which vLLM cannot")
    if not files.path(WEIGHTS):
        return
    if not (shapes := files.shapes(WEIGHTS)):
        yield broken(
            WEIGHTS, "holds no tensors", "Save the adapter again, with its weights gathered."
        )
    elif fault := find_placeholders(WEIGHTS, shapes):
        yield broken(WEIGHTS, fault.problem, fault.hint)
    elif problem := _mismatch(shapes, base):
        hint = "Serve it on the model that it was trained on."
        yield broken(WEIGHTS, f"is for another model: {problem}", hint)


def _names(value: object) -> set[str]:
    return set(map(str, value)) if isinstance(value, list) else set()


def _mismatch(shapes: Mapping[str, list[int]], base: Mapping[str, Any]) -> str | None:
    is_plain = base.get("model_type") in PLAIN_TYPES
    text = base["text_config"] if isinstance(base.get("text_config"), dict) else base
    if not (is_plain or text.get("model_type") in PLAIN_TYPES):
        return None
    parts = [(key, part) for key in shapes if (part := _PART.fullmatch(key))]
    parts = [(key, part) for key, part in parts if LAYER.search(key) and len(shapes[key]) == 2]
    if is_plain and parts and not any(re.match(r"(model\.)?layers\.", p[1]) for _, p in parts):
        return f"{parts[0][0][:200]} and the rest match none of this one's modules, model.layers.*"
    for key, part in parts:
        if _OTHER_TOWER.search(key):
            continue
        layer = int(match[1]) if (match := LAYER.search(key)) else 0
        if isinstance(depth := text.get("num_hidden_layers"), int) and layer >= depth:
            return f"it has a layer {layer}, and this one has {depth} layers"
        fields = _INPUTS | _PLAIN_INPUTS if part[3] == "A" else _OUTPUTS | _PLAIN_OUTPUTS
        size, field = shapes[key][part[3] == "A"], fields.get(part[2], "")
        if isinstance(text.get(field), int) and size != text[field]:
            return f"its {field} is {size}, and this one's is {text[field]}"
    return None
