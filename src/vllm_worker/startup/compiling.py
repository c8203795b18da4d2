"""Decides whether vLLM runs torch.compile, which takes most of a first start on a GPU.

Without it, vLLM still captures CUDA graphs for decoding. docs/startup.md gives the evidence.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_worker.settings import Settings
from vllm_worker.sizing.config import Config, expert_count
from vllm_worker.vllm_facts.flag_names import FlagName

logger = logging.getLogger(__name__)

_OWNERS_CHOICES = (FlagName.COMPILATION_CONFIG, FlagName.OPTIMIZATION_LEVEL)
_GPUS_OF_A_LARGE_MODEL = 4


@dataclass(frozen=True)
class Compiling:
    is_on: bool
    reason: str
    is_our_choice: bool = True

    def flags(self, others: Mapping[str, Any]) -> dict[str, object]:
        """Logs the choice, and returns the flags that carry it out."""
        if self.is_on:
            logger.info("torch.compile is left to vLLM, because %s", self.reason)
            return {}
        logger.info(
            "torch.compile is off, because %s. CUDA graphs stay on. Decoding may be slower: by "
            "about 1%% for Llama and Qwen3 in vLLM's tests. TORCH_COMPILE=true turns it on.",
            self.reason,
        )
        config = others.get(FlagName.COMPILATION_CONFIG, {})
        return {FlagName.COMPILATION_CONFIG: {**config, "mode": 0}}


def choose_compiling(
    settings: Settings,
    flags: Mapping[str, Any],
    config: Config,
    *,
    has_archive_store: bool,
    has_failed_without: bool,
) -> Compiling:
    """`flags` are the engine's, with our defaults. `config` is the model's."""
    if settings.torch_compile is not None:
        reason = f"TORCH_COMPILE is {str(settings.torch_compile).lower()}"
        return Compiling(settings.torch_compile, reason, is_our_choice=False)
    chosen = [name.upper() for name in _OWNERS_CHOICES if name in settings.flags]
    gpus = flags.get(FlagName.TENSOR_PARALLEL_SIZE, 1)
    gpus *= flags.get(FlagName.PIPELINE_PARALLEL_SIZE, 1)
    gpus *= flags.get(FlagName.DATA_PARALLEL_SIZE, 1)
    reasons_to_compile = {
        f"you set {' and '.join(chosen)}": chosen,
        "PERFORMANCE_MODE is throughput": flags.get(FlagName.PERFORMANCE_MODE) == "throughput",
        "the start without it failed": has_failed_without,
        "all nodes must do the same": flags.get(FlagName.NNODES, 1) > 1,
        "the start-up cache keeps its result": has_archive_store,
        "a large mixture of experts can be much slower without it": (
            expert_count(config) and gpus >= _GPUS_OF_A_LARGE_MODEL
        ),
    }
    for reason, holds in reasons_to_compile.items():
        if holds:
            return Compiling(True, reason)
    return Compiling(False, "there is no volume or bucket to keep its result")
