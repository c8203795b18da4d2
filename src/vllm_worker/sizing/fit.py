"""Refuses a model whose weights cannot fit in the GPUs, before they are downloaded.

The estimate is low on purpose, so that a model that would fit is not refused. A model that is only
slightly too large therefore passes, and fails later with `out_of_memory`.
"""

import json
import re
from collections.abc import Sequence

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.sizing.config import Config, Flags, expert_count, quantization, text_model
from vllm_worker.sizing.parallel import tensor_parallel_size
from vllm_worker.sizing.weights import (
    Weights,
    bytes_a_parameter,
    declared_share,
    growth,
    loaded_bytes,
)
from vllm_worker.vllm_facts.flag_names import FlagName

# vLLM does not load all of a checkpoint. It skips a tied output layer, and the layers for
# multi-token prediction.
_LOADED_SHARE = 0.9
# It loads even less if it leaves out a model's encoders or its speech synthesis.
_LOADED_SHARE_OF_TEXT_PART = 0.65
# These tables stay in the host's memory, and their share of the weights is not known here.
_HOST_TABLES = ("engram_layer_ids", "ple_layer_ids")
_RESHAPING_OVERRIDE = re.compile(r"layers|experts|quant|architectures|dtype")


def check_fit(
    weights: Weights, config: Config, flags: Flags, gpu_bytes: Sequence[int], usable_share: float
) -> None:
    """Raises WorkerError if the weights cannot fit.

    `gpu_bytes` has the memory of each GPU on this node. `usable_share` is the share that vLLM may
    use.
    """
    if not gpu_bytes or not _is_predictable(config, flags):
        return
    used = _gpus_used(config, flags, len(gpu_bytes))
    if used > len(gpu_bytes) * flags.get(FlagName.NNODES, 1):
        return  # Ray will use other machines too, whose GPUs are not known here
    total = used * max(gpu_bytes)
    offloaded = used * flags.get(FlagName.CPU_OFFLOAD_GB, 0) * 2**30
    room = (total * usable_share + offloaded) / _share_on_gpus(config, flags)

    def loaded(float32_share: float) -> float:
        return weights.size * growth(config, flags, float32_share)

    needed = loaded(declared_share(config))
    # Trainers often save 32-bit weights with a config that says 16 bits. If that would decide the
    # case, the files' headers are read.
    if loaded(1) <= room < loaded(0):
        needed = loaded_bytes(weights, config, flags)
    if needed <= room:
        return
    message = f"The model's weights are {_gb(weights.size)}"
    if _gb(needed) != _gb(weights.size):
        message += f", about {_gb(needed)} once loaded"
    message += ", and this worker's GPU has" if used == 1 else f", and the {used} GPUs in use have"
    message += f" {_gb(total)}, of which vLLM may use {_gb(total * usable_share)}."
    if offloaded:
        message += f" CPU_OFFLOAD_GB adds {_gb(offloaded)}."
    hint = _ways_out(config, flags, idle_gpus=max(0, len(gpu_bytes) - used))
    raise WorkerError(Code.MODEL_TOO_LARGE, message, hint, Blame.DEPLOYMENT)


def _is_predictable(config: Config, flags: Flags) -> bool:
    return not (
        any(text_model(config).get(key) for key in _HOST_TABLES)
        or _RESHAPING_OVERRIDE.search(json.dumps(flags.get(FlagName.HF_OVERRIDES)))
        or any(
            flags.get(f)
            for f in (FlagName.MM_ENCODER_ONLY, FlagName.MODEL_CLASS_OVERRIDES, FlagName.WORKER_CLS)
        )
    )


def _gpus_used(config: Config, flags: Flags, gpus_on_node: int) -> int:
    used = tensor_parallel_size(flags, gpus_on_node, config)
    used *= flags.get(FlagName.PIPELINE_PARALLEL_SIZE, 1)
    if expert_count(config):
        # Replicas split the experts among them, and the experts are nearly all of the weights.
        used *= flags.get(FlagName.DATA_PARALLEL_SIZE, 1)
        used *= flags.get(FlagName.PREFILL_CONTEXT_PARALLEL_SIZE, 1)
    return int(used)


def _share_on_gpus(config: Config, flags: Flags) -> float:
    partial = flags.get(FlagName.LANGUAGE_MODEL_ONLY) or 0 in _media_limits(flags)
    share = _LOADED_SHARE_OF_TEXT_PART if partial or "talker_config" in config else _LOADED_SHARE
    group = flags.get(FlagName.OFFLOAD_GROUP_SIZE)
    if group:
        # Even if every layer is offloaded, those that are being prefetched are on the GPU.
        share *= max(0.01, 1 - flags.get(FlagName.OFFLOAD_NUM_IN_GROUP, 1) / group)
    return share


def _media_limits(flags: Flags) -> list[object]:
    limits = (flags.get(FlagName.LIMIT_MM_PER_PROMPT) or {}).values()
    return [limit.get("count") if isinstance(limit, dict) else limit for limit in limits]


def _ways_out(config: Config, flags: Flags, idle_gpus: int) -> str:
    ways = ["Use larger GPUs (and take the smaller types off the endpoint) or more GPUs a worker"]
    if idle_gpus:
        ways.append(
            f"use the {idle_gpus} left idle with TENSOR_PARALLEL_SIZE or PIPELINE_PARALLEL_SIZE"
        )
    if not quantization(config):
        ways.append("use a quantised release of the model (AWQ, GPTQ, FP8)")
        if not flags.get(FlagName.QUANTIZATION):
            ways.append("set QUANTIZATION=fp8")
    if bytes_a_parameter(flags) > 2:
        ways.append("unset DTYPE")
    if FlagName.GPU_MEMORY_UTILIZATION in flags:
        ways.append("raise GPU_MEMORY_UTILIZATION")
    return f"{'; '.join(ways)}; or keep a part in the host's memory with CPU_OFFLOAD_GB (slow)."


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
