"""Recognises a LoRA adapter, and checks that vLLM can serve it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from vllm_worker.codes import Code
from vllm_worker.store.download.headers import local_header
from vllm_worker.store.needs import Fault
from vllm_worker.store.verify.fileset import FileSet
from vllm_worker.store.verify.tensors import find_placeholders
from vllm_worker.store.verify.weights import NOT_THE_MODEL, is_weight

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MERGE = "Merge the adapter into its base model, and serve that."
_SAVE_AGAIN = "Save the adapter again with PEFT."
_FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
# Other tensors that vLLM accepts in an adapter: a classifier, and the embeddings that PEFT saves
# beside their LoRA.
_WHOLE = re.compile(
    r".*\b((score|classifier)\.(weight|bias)|(embed_tokens|lm_head)\.base_layer\.weight)"
)
# Options with which PEFT computes something other than the base plus B times A.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "Activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias of its own",
    "trainable_token_indices": "tokens of its own",
}
# The values of `init_lora_weights` that vLLM accepts. Most others, such as PiSSA, also change the
# base model's weights.
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_TOWER = re.compile(r"vis(ual|ion)|image|audio|projector|connector")
_PACKAGING = re.compile(
    r"^meta|unsloth|bnb|[48]bit|awq|gptq|(nv|mx)?fp[48]|int[48]|w\d+a\d+|bf16|dynamic|quantized|hf$"
)


def is_adapter(files: FileSet) -> bool:
    """Decides by the weight files, because trainers often save a config.json with an adapter."""
    names = {name for name in (*files.names, *(files.sizes or ())) if "/" not in name}
    has_model = any(is_weight(name) and not NOT_THE_MODEL.fullmatch(name) for name in names)
    return CONFIG in names and not has_model and not any(".index." in name for name in names)


def rank_of(config: Mapping[str, object]) -> int:
    """Returns the highest rank of any module in the adapter."""
    return max(_ranks(config), default=0)


def _ranks(config: Mapping[str, object]) -> list[int]:
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    return [rank for rank in ranks if isinstance(rank, int)]


def is_same_base(named: str, served: str) -> bool:
    """Whether two Hub ids name one model. Mirrors and quantised releases count as the same."""

    def core(name: str) -> str:
        return re.sub(r"[\W_]", "", _PACKAGING.sub("", name.rpartition("/")[2].lower()))

    return core(named) == core(served)


def broken(name: str, problem: str, hint: str = _MERGE) -> Fault:
    return Fault(name, problem, Code.ADAPTER_UNUSABLE, hint)


def adapter_faults(files: FileSet) -> list[Fault]:
    if not files.path(CONFIG):
        return []
    config = files.mapping(CONFIG)
    faults = config_faults(config)
    if faults or not files.path(WEIGHTS):
        return faults
    return tensor_faults(files.shapes(WEIGHTS), config)


def config_faults(config: Mapping[str, object]) -> list[Fault]:
    kind = str(config.get("peft_type", "LORA")).upper()
    if kind != "LORA":
        return [broken(CONFIG, f"is of the type {kind[:40]}, and vLLM serves only LoRA")]
    rank = config.get("r")
    if not isinstance(rank, int) or rank < 1:
        return [broken(CONFIG, "has no rank `r`", _SAVE_AGAIN)]
    missing = [key for key in ("lora_alpha", "target_modules") if key not in config]
    if missing:
        return [broken(CONFIG, f"has no `{missing[0]}`", _SAVE_AGAIN)]
    faults = [
        broken(CONFIG, f"has {what} (`{key}`), which vLLM does not serve")
        for key, what in _VARIANTS.items()
        if config.get(key)
    ]
    if config.get("bias", "none") != "none":
        faults.append(broken(CONFIG, "trains the base's biases (`bias`), which vLLM cannot swap"))
    whole = sorted(_names(config.get("modules_to_save")) - {"classifier", "score"})
    if whole:
        problem = f"replaces whole modules ({', '.join(whole)}), which vLLM cannot"
        faults.append(broken(CONFIG, problem))
    start = config.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _PLAIN_STARTS:
        problem = f"has `init_lora_weights` {start[:40]}, which vLLM does not serve"
        hint = "PiSSA and its kin change the base's weights too. Merge the adapter into its base, "
        hint += "or save it with PEFT's path_initial_model_for_weight_conversion. If the served "
        hint += "base has the weights that it was trained on, set init_lora_weights to true."
        faults.append(broken(CONFIG, problem, hint))
    return faults


def tensor_faults(shapes: Mapping[str, list[int]], config: Mapping[str, object]) -> list[Fault]:
    if not shapes:
        hint = "Save the adapter again, with its weights gathered."
        return [broken(WEIGHTS, "holds no tensors", hint)]
    fault = find_placeholders(WEIGHTS, shapes)
    if fault:
        return [broken(WEIGHTS, fault.problem, fault.hint)]
    for name in shapes:
        if not (_FACTOR.fullmatch(name) or _WHOLE.fullmatch(name)):
            return [broken(WEIGHTS, f"holds {name[:200]}, which is no LoRA tensor")]
    for module, pair in pairs_in(shapes).items():
        if len(pair) < 2:
            problem = f"has only one of lora_A and lora_B for {module[:200]}"
            return [broken(WEIGHTS, problem, _SAVE_AGAIN)]
        # Fused experts have the rank once for each expert.
        if len(pair["A"]) == 2 and "experts" not in module and pair["A"][0] not in _ranks(config):
            problem = f"has rank {pair['A'][0]} for {module[:200]}, which {CONFIG} does not give"
            return [broken(WEIGHTS, problem, f"Use the {CONFIG} that was saved with it.")]
    return []


def pairs_in(shapes: Mapping[str, list[int]]) -> dict[str, dict[str, list[int]]]:
    """Returns, for each module, the shapes of its LoRA matrices "A" and "B"."""
    pairs: dict[str, dict[str, list[int]]] = {}
    for name, shape in shapes.items():
        factor = _FACTOR.fullmatch(name)
        if factor:
            pairs.setdefault(factor[1], {})[factor[2]] = shape
    return pairs


def trains_a_tower(weights: Path) -> bool:
    """Whether the adapter changes a vision or audio tower.

    Training on text alone leaves the tower's lora_B at zero, so the values have to be read.
    """
    if weights.name != WEIGHTS:
        return False
    header = local_header(weights)
    with weights.open("rb") as file:
        for name, tensor in json.loads(header[8:]).items():
            if name.endswith(".lora_B.weight") and _TOWER.search(name):
                start, end = tensor["data_offsets"]
                file.seek(len(header) + start)
                if file.read(end - start).strip(b"\0"):
                    return True
    return False


def _names(value: object) -> set[str]:
    return set(map(str, value)) if isinstance(value, list) else set()
