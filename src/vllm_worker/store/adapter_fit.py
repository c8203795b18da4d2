"""Checks that an adapter fits its base model, before the weights of either are downloaded.

Only configs and safetensors headers are read. The engine checks again later and more exactly,
because it has the built model and the tensors' values.
"""

import re
from collections.abc import Mapping

from vllm_worker.errors import Blame
from vllm_worker.store.inventory import Inventory
from vllm_worker.store.measure import weight_headers
from vllm_worker.store.needs import Fault, faults_error
from vllm_worker.store.survey import read_config
from vllm_worker.store.verify import adapter

_HEADER_SECONDS = 5
_UNPACKED_TYPES = ("F32", "F16", "BF16", "F8_E4M3")
# These prefixes of a tensor's name depend on the class that was trained, so they are ignored.
_WRAPPER = re.compile(r"(?<![^.])(base_model|model|language_model)\.")
_IN_A_LAYER = re.compile(r"([^\d]*\.)(\d+)\.")

Shapes = Mapping[str, list[int]]


def check_adapters(adapters: list[Inventory], base: Inventory | None) -> None:
    """Raises WorkerError for the first adapter that vLLM cannot serve on `base`."""
    if not adapters:
        return
    headers = weight_headers(base, _HEADER_SECONDS) if base else {}
    is_whole = base is not None and len(headers) == len(base.findings.weights)
    weights = {
        _WRAPPER.sub("", name): shape for name, shape in _shapes(headers, hides_packed=True).items()
    }
    for inventory in adapters:
        config = read_config(inventory, adapter.CONFIG)
        faults = adapter.config_faults(config) if config else []
        shapes = _shapes(weight_headers(inventory, _HEADER_SECONDS), hides_packed=False)
        if shapes:
            faults = faults or adapter.tensor_faults(shapes, config)
            faults = faults or _faults_on_base(shapes, weights, is_whole)
        if faults:
            raise faults_error(
                f"{inventory.reference} cannot be used", faults, "", Blame.DEPLOYMENT
            )


def _shapes(headers: Mapping[str, Mapping[str, object]], *, hides_packed: bool) -> Shapes:
    """Returns each tensor's shape.

    A packed (quantised) tensor does not have the shape of its module. With `hides_packed`, its
    shape is given as an empty list.
    """
    return {
        name: tensor["shape"] if tensor.get("dtype") in _UNPACKED_TYPES or not hides_packed else []
        for header in headers.values()
        for name, tensor in header.items()
        if isinstance(tensor, dict) and isinstance(tensor.get("shape"), list)
    }


def _faults_on_base(shapes: Shapes, weights: Shapes, is_whole: bool) -> list[Fault]:
    """Compares an adapter's `shapes` with the base model's `weights`.

    `is_whole` says that all the base's headers were read, so a layer that is not in them does not
    exist.
    """
    layers = {match[0] for match in map(_IN_A_LAYER.match, weights) if match}
    for module, pair in adapter.pairs_in(shapes).items():
        name = _WRAPPER.sub("", module)
        layer = _IN_A_LAYER.match(name)
        if is_whole and layer and layer[0] not in layers and f"{layer[1]}0." in layers:
            return [_for_another_model(f"it has a layer {layer[2]}, and this one has none")]
        ours, a, b = weights.get(f"{name}.weight", []), pair["A"], pair["B"]
        # The order of the sizes is ignored, because embeddings and GPT-2's layers are stored
        # transposed.
        if len(ours) == len(a) == len(b) == 2 and sorted(ours) != sorted([b[0], a[1]]):
            return [_for_another_model(f"its {name} is {[b[0], a[1]]}, and this one's is {ours}")]
    return []


def _for_another_model(problem: str) -> Fault:
    hint = "Serve it on the model that it was trained on."
    return adapter.broken(adapter.WEIGHTS, f"is for another model: {problem}", hint)
