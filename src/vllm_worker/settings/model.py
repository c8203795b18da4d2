"""The settings, and the variables that the worker's own come from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr

from vllm_worker.limits import JobLimits
from vllm_worker.settings.values import COUNT, TEXT
from vllm_worker.system.local_disk import default_local_cache_dir
from vllm_worker.vllm_facts.facts import Flag

_LIST = Flag("list", "str", words="many")
_SWITCH = Flag("switch", "bool")
_SECONDS = Flag("seconds", "float", above=0)
_PORT = Flag("port", "int", minimum=1, maximum=65535)


@dataclass(frozen=True)
class Variable:
    """Where a field comes from. docs/configuration.md is generated from these."""

    names: str  # separated by spaces; the first one that is set wins
    shape: Flag
    meaning: str
    default: str = ""  # in words, where the field's default does not tell
    listener: bool = False  # read by `vllm-worker http` alone
    platforms: bool = False  # RunPod's own, so a value that we cannot read stops nothing


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Annotated[
        str,
        Variable(
            "MODEL_NAME",
            TEXT,
            "A Hub id or URL, a folder, or an `s3://` or `tos://` address.",
            default="required on RunPod; a small model elsewhere",
        ),
    ]
    hf_token: Annotated[
        SecretStr | None,
        Variable("HF_TOKEN HUGGING_FACE_HUB_TOKEN", TEXT, "For gated and private models."),
    ] = None
    base_path: Annotated[
        Path,
        Variable("BASE_PATH", TEXT, "The network volume. Used if it exists, never created."),
    ] = Path("/runpod-volume")
    local_cache_dir: Annotated[
        Path,
        Variable(
            "LOCAL_CACHE_DIR",
            TEXT,
            "Local disk: for links and caches, and for downloads that the volume cannot take.",
            default="`~/.cache/vllm-worker`; the image sets its own",
        ),
    ] = Field(default_factory=lambda: default_local_cache_dir({}))
    model_origin: Annotated[
        str | None,
        Variable("MODEL_ORIGIN", TEXT, "The repo or bucket that completes a model folder."),
    ] = None
    model_refresh: Annotated[
        bool,
        Variable("MODEL_REFRESH", _SWITCH, "At start, follow a cached branch that has moved."),
    ] = False

    lora_sources: Annotated[
        tuple[str, ...],
        Variable(
            "LORA_SOURCES",
            _LIST,
            "Folders, Hub patterns such as `acme/*`, and bucket prefixes in which a job's `model` "
            "is [looked up](adapters.md).",
        ),
    ] = ()
    lora_base_model: Annotated[
        str | None,
        Variable(
            "LORA_BASE_MODEL",
            TEXT,
            "The model under an adapter that `MODEL_NAME` names.",
            default="the one in the adapter's config",
        ),
    ] = None

    handler_file: Annotated[
        str | None,
        Variable(
            "HANDLER_FILE",
            TEXT,
            "The Python file with [your handler](handlers.md), for the `vllm-worker` commands.",
            default="`handler.py` of the image or the checkout",
        ),
    ] = None
    max_concurrency: Annotated[
        int, Variable("MAX_CONCURRENCY", COUNT, "Jobs that one worker runs at once.")
    ] = 30
    native_stream_format: Annotated[
        Literal["tokens", "sse"],
        Variable(
            "NATIVE_STREAM_FORMAT",
            Flag("format", "str", choices=("tokens", "sse")),
            "What a streamed `prompt` or `messages` job yields.",
        ),
    ] = "tokens"
    raw_openai_output: Annotated[
        bool,
        Variable(
            "RAW_OPENAI_OUTPUT",
            _SWITCH,
            "OpenAI routes stream SSE text, as OpenAI clients need. If false, parsed events.",
        ),
    ] = True
    allowed_routes: Annotated[
        tuple[str, ...],
        Variable("ALLOWED_ROUTES", _LIST, "More vLLM routes that jobs may call; `*` matches."),
    ] = ()
    allow_private_media_urls: Annotated[
        bool,
        Variable(
            "ALLOW_PRIVATE_MEDIA_URLS",
            _SWITCH,
            "Let image, audio and video URLs point at private and loopback addresses.",
        ),
    ] = False
    allow_transfer_params: Annotated[
        bool,
        Variable(
            "ALLOW_TRANSFER_PARAMS",
            _SWITCH,
            "Accept `kv_transfer_params` and `ec_transfer_params`, if only your own router calls.",
        ),
    ] = False

    startup_timeout: Annotated[
        float, Variable("VLLM_STARTUP_TIMEOUT", _SECONDS, "Seconds that start-up may take.")
    ] = 1800
    init_timeout: Annotated[
        float,
        Variable(
            "RUNPOD_INIT_TIMEOUT",
            _SECONDS,
            "Seconds of start-up after which RunPod marks a worker unhealthy. RunPod reads it from "
            "the endpoint; the worker only warns when a download will pass it.",
            platforms=True,
        ),
    ] = 420
    request_timeout: Annotated[
        float | None, Variable("REQUEST_TIMEOUT", _SECONDS, "Seconds that one job may take.")
    ] = None
    engine_hang_timeout: Annotated[
        float,
        Variable(
            "ENGINE_HANG_TIMEOUT",
            _SECONDS,
            "Seconds without progress on running requests before the engine counts as hung.",
        ),
    ] = 300
    startup_fault_idle_timeout: Annotated[
        float,
        Variable(
            "STARTUP_FAULT_IDLE_TIMEOUT",
            _SECONDS,
            "Seconds without a job after which a worker that cannot start exits.",
        ),
    ] = 60
    startup_cache: Annotated[
        bool,
        Variable("STARTUP_CACHE", _SWITCH, "Keep vLLM's start-up caches for later workers."),
    ] = True
    startup_cache_home: Annotated[
        str | None,
        Variable(
            "STARTUP_CACHE_HOME",
            TEXT,
            "A folder, or an `s3://` or `tos://` prefix, that holds them besides the volume.",
        ),
    ] = None

    host: Annotated[
        str,
        Variable(
            "HOST",
            TEXT,
            "The IP address to listen on. Kubernetes needs this or `API_KEY` to be set.",
            default="`0.0.0.0` on RunPod and Kubernetes, else `127.0.0.1`",
            listener=True,
        ),
    ] = "127.0.0.1"
    port: Annotated[int, Variable("PORT", _PORT, "The port to listen on.", listener=True)] = 80
    port_health: Annotated[
        int | None,
        Variable("PORT_HEALTH", _PORT, "The port for `/ping`.", default="`PORT`", listener=True),
    ] = None
    health_check_path: Annotated[
        str,
        Variable("HEALTH_CHECK_PATH", TEXT, "A path that answers as `/ping` does.", listener=True),
    ] = "/ping"
    api_key: Annotated[
        SecretStr | None,
        Variable("API_KEY VLLM_API_KEY", TEXT, "The bearer token to require.", listener=True),
    ] = None

    limits: JobLimits = JobLimits()
    # The vLLM flags that the user set, by snake_case name, as JSON values.
    flags: Mapping[str, Any] = Field(default_factory=dict)
    # For requests with tools alone: a parser's name, "auto" or "off". None leaves all to the flags.
    tool_parser: str | None = "auto"
    chooses_reasoning_parser: bool = False
    on_platform: bool = False
    # The rest of the owner's environment, for the variables that other libraries define.
    variables: Mapping[str, str] = Field(default_factory=dict, repr=False)
    # Where LOCAL_CACHE_DIR was meant to be, if that cannot be written. It may still hold models.
    read_only_cache_dir: Path | None = None
    # Variables that would crash or mislead vLLM; to be deleted before it is imported.
    engine_env_removals: tuple[str, ...] = ()
    # Field or flag name -> where its value came from.
    sources: Mapping[str, str] = Field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # Held back, so that a stray PORT cannot stop a worker that listens on nothing.
    listener_faults: tuple[str, ...] = ()


OWN_VARIABLES: dict[str, Variable] = {
    name: variable
    for name, field in Settings.model_fields.items()
    for variable in field.metadata
    if isinstance(variable, Variable)
}
