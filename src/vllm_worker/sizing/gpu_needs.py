"""Which kinds of GPU have the kernels that a model needs. A capability of 8.9 is written 89."""

from dataclasses import dataclass

from vllm_worker.sizing.config import Config, Flags, section, text_model
from vllm_worker.sizing.kv_cache import bytes_a_value

_SPARSE_KEYS = ("index_topk", "compress_ratios", "sparse_attention_config")
# Before Hopper, only Triton's backend has these models' attention sinks or head sizes.
_ON_TRITON = ("gpt_oss", "gemma4", "gemma4_text")


@dataclass(frozen=True)
class GpuNeed:
    feature: str
    capability: int

    def is_met_by(self, capability: int) -> bool:
        return capability >= self.capability

    def __str__(self) -> str:
        return f"{self.feature} needs compute capability {self.capability / 10:.1f} or more."


def gpu_need(config: Config, flags: Flags) -> GpuNeed | None:
    text = text_model(config)
    if any(text.get(key) for key in _SPARSE_KEYS):
        return GpuNeed("Its sparse attention", 90)
    backend = flags.get("attention_backend") or section(flags, "attention_config").get("backend")
    on_triton = str(backend).upper().startswith("TRITON") or (
        not backend and (text.get("model_type") in _ON_TRITON or text.get("kv_lora_rank"))
    )
    if on_triton and bytes_a_value(config, flags) == 1:
        return GpuNeed("An FP8 KV cache on Triton's attention", 89)
    return None
