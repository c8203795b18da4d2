"""The parts of vLLM's objects that the front uses, as types. This module does not import vLLM."""

from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Literal, Protocol, Self, TypedDict, TypeVar, overload

T = TypeVar("T")
ChatMessage = dict[str, object]


class Tokenizer(Protocol):
    name_or_path: str
    vocab_size: int
    max_token_id: int
    truncation_side: str
    eos_token: str | None
    eos_token_id: int | None
    all_special_ids: Sequence[int]
    special_tokens_map: Mapping[str, object]

    def encode(self, text: str, add_special_tokens: bool = ...) -> list[int]: ...
    def decode(self, ids: Sequence[int], skip_special_tokens: bool = ...) -> str: ...
    def get_added_vocab(self) -> Mapping[str, int]: ...
    def apply_chat_template(self, chat: object, /, **options: object) -> str | list[int]: ...
    @overload
    def convert_ids_to_tokens(self, ids: int) -> str: ...
    @overload
    def convert_ids_to_tokens(self, ids: list[int]) -> list[str]: ...


class ModelConfig(Protocol):
    dtype: object
    runner_type: str
    max_model_len: int
    renderer_num_workers: int
    is_multimodal_model: bool
    is_encoder_decoder: bool
    allowed_local_media_path: str
    allowed_media_domains: list[str] | None

    def get_vocab_size(self) -> int: ...


class LoadConfig(Protocol):
    load_format: object


class StructuredOutputsConfig(Protocol):
    backend: str


class VllmConfig(Protocol):
    model_config: ModelConfig
    load_config: LoadConfig
    structured_outputs_config: StructuredOutputsConfig
    kv_transfer_config: object
    ec_transfer_config: object


class Prompt(TypedDict, total=False):
    """A prompt on its way from text to tensors. Each step adds some of these keys."""

    type: str
    prompt: str
    prompt_token_ids: list[int]
    prompt_embeds: object
    encoder_prompt: "Prompt"
    decoder_prompt: "Prompt | None"
    multi_modal_data: Mapping[str, object] | None
    multi_modal_uuids: object
    mm_placeholders: object
    mm_kwargs: object


class TokenizeParams(Protocol):
    max_input_tokens: int | None
    truncate_prompt_tokens: int | None
    truncation_side: str | None

    def apply_pre_tokenization(self, tokenizer: Tokenizer, prompt: Prompt) -> Prompt: ...


class ChatParams(Protocol):
    chat_template: str | None
    chat_template_kwargs: dict[str, object]


class RendererThreads(Protocol):
    def submit(self, work: Callable[..., T], /, *args: object) -> Future[T]: ...
    def replace_inner(self) -> None: ...


class Renderer(Protocol):
    model_config: ModelConfig
    tokenizer: Tokenizer  # it is None only where a check says so
    _executor: RendererThreads

    async def tokenize_prompt_async(self, prompt: Prompt, params: TokenizeParams) -> Prompt: ...
    def render_messages(
        self, messages: list[ChatMessage], params: ChatParams
    ) -> tuple[object, Prompt]: ...


class TemplateSettings(Protocol):
    """What the owner has set for all chats."""

    chat_template: str | None
    chat_template_content_format: str
    default_chat_template_kwargs: Mapping[str, object] | None


class OnlineRenderer(TemplateSettings, Protocol):
    use_harmony: bool


class Adapter(Protocol):
    """vLLM's LoRARequest."""

    lora_name: str
    lora_path: str
    lora_int_id: int


class ModelCard(Protocol):
    id: str
    root: str | None

    def model_dump(self) -> dict[str, object]: ...


class ModelList(Protocol):
    data: list[ModelCard]

    def model_dump(self) -> dict[str, object]: ...


class ServedModels(Protocol):
    lora_requests: Mapping[object, Adapter]

    def is_base_model(self, name: str) -> bool: ...
    async def show_available_models(self) -> ModelList: ...


class SamplingParams(Protocol):
    logprobs: int | None
    output_kind: object
    ignore_eos: bool
    detokenize: bool
    stop: list[str]

    def clone(self) -> Self: ...
    def update_from_generation_config(self, config: Mapping[str, object]) -> None: ...


class Choice(Protocol):
    index: int
    token_ids: Sequence[int]
    finish_reason: Literal["stop", "length", "abort", "error"] | None


class Output(Protocol):
    """vLLM's RequestOutput. A pooling model's has only `finished`."""

    finished: bool
    outputs: list[Choice]
    num_cached_tokens: int | None
    num_cache_creation_tokens: int | None


Outputs = AsyncGenerator[Output, None]
# A model that transcribes in real time gets a stream in place of a prompt.
EnginePrompt = Prompt | AsyncGenerator[object, None]


class CoreRequest(Protocol):
    """What goes to the engine's process for each sequence."""

    request_id: str
    external_req_id: str
    priority: int


class Tensor(Protocol):
    def isnan(self) -> "Tensor": ...
    def any(self) -> object: ...


class PromptLogprobs(Protocol):
    logprobs: Tensor


class CoreOutput(Protocol):
    """What comes back from the engine's process for each sequence and step."""

    request_id: str
    num_nans_in_logits: int
    pooling_output: Tensor | None
    new_prompt_logprobs_tensors: PromptLogprobs | None


class OutputQueue(Protocol):
    def put(self, error: Exception, /) -> None: ...
    async def get(self) -> object: ...
    def close(self) -> None: ...


class RequestState(Protocol):
    queue: OutputQueue


class OutputProcessor(Protocol):
    request_states: Mapping[str, RequestState]


class InputProcessor(Protocol):
    generation_config_fields: Mapping[str, int | Iterable[int] | None]


class Llm(Protocol):
    """vLLM's AsyncLLMEngine."""

    vllm_config: VllmConfig
    model_config: ModelConfig
    renderer: Renderer
    input_processor: InputProcessor
    output_processor: OutputProcessor

    async def add_request(self, name: str, prompt: Prompt, params: object, /) -> OutputQueue: ...
    def shutdown(self) -> None: ...
