"""Defines `Settings`, and the environment variable behind each of the worker's own settings."""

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
    """The variable that sets a field. docs/configuration.md is generated from these."""

    names: str  # separated by spaces; the first one that is set wins
    shape: Flag
    meaning: str
    default: str = ""  # the default in words, if the field's own default does not explain it
    listener: bool = False  # only `vllm-worker http` reads it
    platforms: bool = False  # RunPod defines it, so a bad value is only a warning


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Annotated[
        str,
        Variable(
            "MODEL_NAME",
            TEXT,
            "The model to serve: a Hugging Face Hub id such as `Qwen/Qwen3-8B`, a Hub URL, a "
            "folder, or an `s3://` or `tos://` address.",
            default="required on RunPod; a small model elsewhere",
        ),
    ]
    hf_token: Annotated[
        SecretStr | None,
        Variable(
            "HF_TOKEN HUGGING_FACE_HUB_TOKEN", TEXT, "A Hub token, for gated and private models."
        ),
    ] = None
    base_path: Annotated[
        Path,
        Variable(
            "BASE_PATH",
            TEXT,
            "Where the network volume is mounted. The worker uses this folder if it exists, and "
            "never creates it.",
        ),
    ] = Path("/runpod-volume")
    local_cache_dir: Annotated[
        Path,
        Variable(
            "LOCAL_CACHE_DIR",
            TEXT,
            "A folder on local disk for the worker's caches. Models are downloaded here if the "
            "volume is missing, full or read-only.",
            default="`~/.cache/vllm-worker`; the image sets its own",
        ),
    ] = Field(default_factory=lambda: default_local_cache_dir({}))
    model_origin: Annotated[
        str | None,
        Variable(
            "MODEL_ORIGIN",
            TEXT,
            "If `MODEL_NAME` is a folder that lacks files, the Hub repo or bucket to fetch them "
            "from.",
        ),
    ] = None
    model_refresh: Annotated[
        bool,
        Variable(
            "MODEL_REFRESH",
            _SWITCH,
            "At each start, check the source for a newer version of the model, and fetch it. By "
            "default, a complete cached copy is used without a check.",
        ),
    ] = False

    lora_sources: Annotated[
        tuple[str, ...],
        Variable(
            "LORA_SOURCES",
            _LIST,
            "Where to find a [LoRA adapter](adapters.md) that a job names as its `model`: folders, "
            "Hub patterns such as `acme/*`, or bucket prefixes.",
        ),
    ] = ()
    lora_base_model: Annotated[
        str | None,
        Variable(
            "LORA_BASE_MODEL",
            TEXT,
            "If `MODEL_NAME` is a LoRA adapter, the base model to serve it on.",
            default="the one in the adapter's config",
        ),
    ] = None

    handler_file: Annotated[
        str | None,
        Variable(
            "HANDLER_FILE",
            TEXT,
            "The Python file with [your handler](handlers.md). The `vllm-worker` commands load it.",
            default="`handler.py` of the image or the checkout",
        ),
    ] = None
    max_concurrency: Annotated[
        int, Variable("MAX_CONCURRENCY", COUNT, "How many jobs one worker runs at once.")
    ] = 30
    native_stream_format: Annotated[
        Literal["tokens", "sse"],
        Variable(
            "NATIVE_STREAM_FORMAT",
            Flag("format", "str", choices=("tokens", "sse")),
            "The format of a streamed `prompt` or `messages` job: JSON objects with `tokens`, or "
            "OpenAI's server-sent events (SSE).",
        ),
    ] = "tokens"
    raw_openai_output: Annotated[
        bool,
        Variable(
            "RAW_OPENAI_OUTPUT",
            _SWITCH,
            "If true, OpenAI routes stream SSE text, which OpenAI's clients need. If false, they "
            "stream each event as a JSON object.",
        ),
    ] = True
    allowed_routes: Annotated[
        tuple[str, ...],
        Variable(
            "ALLOWED_ROUTES",
            _LIST,
            "Routes of vLLM that jobs may call in addition to the inference and read-only routes. "
            "`*` is a wildcard, as in `/v1/load_*`.",
        ),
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
            "Accept `kv_transfer_params` and `ec_transfer_params` in requests. They can reach "
            "other requests' caches, so set this only if your own router is the only caller.",
        ),
    ] = False

    startup_timeout: Annotated[
        float,
        Variable("VLLM_STARTUP_TIMEOUT", _SECONDS, "The time limit for start-up, in seconds."),
    ] = 1800
    init_timeout: Annotated[
        float,
        Variable(
            "RUNPOD_INIT_TIMEOUT",
            _SECONDS,
            "RunPod marks a worker unhealthy if it has not started after this many seconds. RunPod "
            "enforces this limit. The worker only warns if a download is likely to exceed it.",
            platforms=True,
        ),
    ] = 420
    request_timeout: Annotated[
        float | None,
        Variable("REQUEST_TIMEOUT", _SECONDS, "The time limit for one job, in seconds."),
    ] = None
    engine_hang_timeout: Annotated[
        float,
        Variable(
            "ENGINE_HANG_TIMEOUT",
            _SECONDS,
            "The engine counts as hung if its running requests make no progress for this many "
            "seconds.",
        ),
    ] = 300
    startup_fault_idle_timeout: Annotated[
        float,
        Variable(
            "STARTUP_FAULT_IDLE_TIMEOUT",
            _SECONDS,
            "A worker that cannot start answers jobs with the error. It exits after this many "
            "seconds without a job.",
        ),
    ] = 60
    torch_compile: Annotated[
        bool | None,
        Variable(
            "TORCH_COMPILE",
            _SWITCH,
            "Whether vLLM [compiles the model](startup.md#compiling-the-model) for the GPU. That "
            "makes a first start much slower, and generating a little faster.",
            default="only if the start-up cache can keep the result",
        ),
    ] = None
    startup_cache: Annotated[
        bool,
        Variable(
            "STARTUP_CACHE",
            _SWITCH,
            "Save vLLM's compile caches, so that later workers [start faster](startup.md).",
        ),
    ] = True
    startup_cache_home: Annotated[
        str | None,
        Variable(
            "STARTUP_CACHE_HOME",
            TEXT,
            "Another place for the compile caches, in addition to the volume: a folder, or an "
            "`s3://` or `tos://` prefix.",
        ),
    ] = None

    host: Annotated[
        str,
        Variable(
            "HOST",
            TEXT,
            "The IP address to listen on. On Kubernetes, you must set either this or `API_KEY`.",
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
        Variable("HEALTH_CHECK_PATH", TEXT, "Another path for the health check.", listener=True),
    ] = "/ping"
    api_key: Annotated[
        SecretStr | None,
        Variable(
            "API_KEY VLLM_API_KEY", TEXT, "The bearer token that callers must send.", listener=True
        ),
    ] = None

    limits: JobLimits = JobLimits()
    # The vLLM flags that the user set, by snake_case name, as JSON values.
    flags: Mapping[str, Any] = Field(default_factory=dict)
    # The parser for requests that have tools: a name, "auto" or "off". With None, vLLM's flags
    # decide.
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
    # These are raised only by `check_listener`, so that a stray PORT cannot stop a queue worker.
    listener_faults: tuple[str, ...] = ()


OWN_VARIABLES: dict[str, Variable] = {
    name: variable
    for name, field in Settings.model_fields.items()
    for variable in field.metadata
    if isinstance(variable, Variable)
}
