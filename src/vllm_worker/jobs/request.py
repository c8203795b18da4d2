"""Defines the Request that every job becomes, and the JobContext that parsing it needs."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from vllm_worker.limits import JobLimits

Json = dict[str, Any]
Output = Json | list[object] | str | bytes  # bytes only for HTTP
Fields = Mapping[str, Set[str]]  # a route's fields: name -> JSON types
Headers = Sequence[tuple[bytes, bytes]]

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
ONE_MODEL = "/v1/models/{model}"
AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")


class RequestFacts(Protocol):
    """What the parser must know of the installed vLLM."""

    @property
    def sampling_params(self) -> Set[str]: ...

    @property
    def request_fields(self) -> Mapping[str, Fields]: ...


@dataclass(frozen=True, kw_only=True)
class JobContext:
    """What parsing a job must know about this worker: its model, routes, settings and limits."""

    served_model: str
    routes: Mapping[str, frozenset[str]]  # path template -> methods
    facts: RequestFacts
    native_stream_format: Literal["tokens", "sse"] = "tokens"
    raw_openai_output: bool = True
    allowed_routes: tuple[str, ...] = ()
    has_chat_template: bool = True
    other_models: tuple[str, ...] = ()  # further served names and LoRA adapters
    has_adapters: bool = False
    context_length: int | None = None
    no_tools_because: tuple[str, str] | None = None  # a message and a hint
    allows_background: bool = False
    allows_transfers: bool = False
    limits: JobLimits = field(default_factory=JobLimits)


@dataclass(frozen=True, kw_only=True)
class Request:
    """One call to vLLM's app."""

    method: str
    path: str
    route: str  # the path's template, which has no caller's text and is safe to log
    query: str = ""
    body: bytes = field(default=b"", repr=False)
    model: str | None = field(default=None, repr=False)
    user: str | None = field(default=None, repr=False)
    native: bool = False
    adds_text: bool = False  # a plain prompt became a chat, but its caller expects "text"
    prompts: int = 1
    choices_per_prompt: int = 1
    values: int = 0
    messages: int = 0
    hide_usage: bool = False  # the worker asked for usage, for its log, and the caller did not
    has_tools: bool = False
    warnings: tuple[str, ...] = ()
    # If set, these bodies are sent in place of `body`, one for each prompt.
    chats: tuple[bytes, ...] = field(default=(), repr=False)
