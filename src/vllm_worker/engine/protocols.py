"""What the engine uses of vLLM's objects, as types that mypy can check without vLLM.

Each docstring names the class that a protocol stands for. The contract test checks that this class
has every member of the protocol.
"""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch
    from vllm.config import LoRAConfig, VllmConfig
    from vllm.lora.layers import LoRAMapping
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.request import LoRARequest
    from vllm.model_executor.models.module_mapping import MultiModelKeys


class RequestState(Protocol):
    """`vllm.v1.engine.output_processor:RequestState`"""

    lora_name: str | None


class OutputProcessor(Protocol):
    """`vllm.v1.engine.output_processor:OutputProcessor`"""

    request_states: Mapping[str, RequestState]


class AdapterHost(Protocol):
    """`vllm.v1.engine.async_llm:AsyncLLM`, as far as adapters need it."""

    vllm_config: "VllmConfig"
    input_processor: object
    output_processor: OutputProcessor
    errored: bool

    def add_lora(self, lora_request: "LoRARequest") -> Awaitable[bool]: ...
    def remove_lora(self, lora_id: int) -> Awaitable[bool]: ...


class Counter(Protocol):
    """`vllm.utils.counter:AtomicCounter`"""

    def inc(self, num: int) -> int: ...


class ServedModels(Protocol):
    """`vllm.entrypoints.openai.models.serving:OpenAIServingModels`"""

    lora_requests: MutableMapping[str, "LoRARequest"]
    lora_id_counter: Counter


class ModelCard(Protocol):
    """`vllm.entrypoints.serve.engine.protocol:ModelCard`"""

    id: str
    parent: str | None


class ModelList(Protocol):
    """`vllm.entrypoints.serve.engine.protocol:ModelList`"""

    data: list[ModelCard]


class SchedulerStats(Protocol):
    """`vllm.v1.metrics.stats:SchedulerStats`"""

    num_waiting_reqs: int
    running_lora_adapters: dict[str, int]
    waiting_lora_adapters: dict[str, int]


class ModelAdapters(Protocol):
    """`vllm.lora.model_manager:LoRAModelManager`, which holds the adapters of one rank's model."""

    model: "torch.nn.Module"
    modules: Mapping[str, "torch.nn.Module"]
    packed_modules: Mapping[str, list[str]]
    lora_config: "LoRAConfig"
    supports_mm: bool
    mm_mapping: "MultiModelKeys"

    def set_adapter_mapping(self, mapping: "LoRAMapping") -> None: ...
    def _match_target_modules(self, module_name: str) -> bool: ...
    def _convert_3d_to_2d_moe_lora(
        self, lora_model: "LoRAModel", module: "torch.nn.Module", module_name: str
    ) -> None: ...


class AdapterReader(Protocol):
    """`vllm.lora.worker_manager:WorkerLoRAManager`, which reads adapters from their files."""

    _adapter_manager: ModelAdapters

    def _load_adapter(self, lora_request: "LoRARequest") -> "LoRAModel": ...


class WeightSource(Protocol):
    """`vllm.model_executor.model_loader.default_loader:DefaultModelLoader.Source`"""

    model_or_path: str
    prefix: str
    subfolder: str | None
    revision: str | None
    fall_back_to_pt: bool
    allow_patterns_overrides: list[str] | None
    is_unused_weight: Callable[[str], bool] | None


class Worker(Protocol):
    """`vllm.v1.worker.worker_base:WorkerBase`, which runs the model on one device."""

    vllm_config: "VllmConfig"
    device: "torch.device"


class InputBatch(Protocol):
    """`vllm.v1.worker.gpu.input_batch:InputBatch`"""

    num_reqs: int
    cu_num_logits: "torch.Tensor"


class SamplerOutput(Protocol):
    """`vllm.v1.worker.gpu.sample.output:SamplerOutput`"""

    num_nans: "torch.Tensor | None"


class Speculation(Protocol):
    """`vllm.v1.spec_decode.metadata:SpecDecodeMetadata`, until 0.33."""

    cu_num_sampled_tokens: "torch.Tensor"


class FirstRunner(Protocol):
    """`vllm.v1.worker.gpu_model_runner:GPUModelRunner`, until 0.33."""

    lora_config: "LoRAConfig | None"
    num_prompt_logprobs: Mapping[str, int]

    def get_model(self) -> "torch.nn.Module": ...
