"""Refuses an adapter that would change nothing. vLLM serves the base model in its name."""

import functools
import re
from typing import Any

from vllm_worker.engine.patches import adapter_rows
from vllm_worker.engine.patches.import_hooks import patch_module


@functools.cache
def install() -> None:
    adapter_rows.install()
    patch_module("vllm.lora.worker_manager", _guard)


def _kind(module_name: str) -> str:
    """Without layer numbers, since a pipeline's stage has only some of the layers."""
    name = module_name.removeprefix("model.").partition(".experts")[0]
    return re.sub(r"\.\d+(?=\.|$)", ".N", name)


def _guard(module: Any) -> None:
    load = module.WorkerLoRAManager._load_adapter

    @functools.wraps(load)
    def load_and_check(manager: Any, request: Any) -> Any:
        lora, target = load(manager, request), manager._adapter_manager
        names = [*target.modules, *(n for parts in target.packed_modules.values() for n in parts)]
        names += [
            n for n, m in target.model.named_modules() if type(m).__name__ == "PPMissingLayer"
        ]
        known = set(map(_kind, names))
        if lora.loras and known.isdisjoint(map(_kind, lora.loras)):
            raise ValueError(
                f"None of the modules of the adapter {request.lora_name}, such as"
                f" {next(iter(lora.loras))}, is one of this model's, such as {names[-1]}."
            )
        return lora

    module.WorkerLoRAManager._load_adapter = load_and_check
