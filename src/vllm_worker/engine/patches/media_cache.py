"""Keeps processed media in the worker's process, so that each request brings the engine its own.

By default vLLM keeps them in the engine, and the worker's process only notes which it has sent. It
notes that too early: if the first job with a picture is refused, cancelled or overtaken, the next
one arrives without it and fails. vLLM itself uses this other cache with data parallelism.
"""

from typing import Any

from vllm_worker.engine.patches.import_hooks import patch_module


def install() -> None:
    patch_module("vllm.multimodal.cache.factories", _patch)


def _patch(module: Any) -> None:
    choose = module._get_cache_type

    def choose_unmirrored(config: Any) -> Any:
        kind = choose(config)
        return "processor_only" if kind == "lru" else kind

    module._get_cache_type = choose_unmirrored
