"""Lists the variables whose values are known not to be secret.

Any other variable is treated as a secret, whatever its name.
"""

import functools
import json
import os
import re
from pathlib import Path

_NAMES = frozenset(
    """
    MODEL_NAME MODEL MODEL_REVISION REVISION CODE_REVISION MODEL_ORIGIN MODEL_REFRESH HF_CONFIG_PATH
    TOKENIZER TOKENIZER_NAME TOKENIZER_REVISION SERVED_MODEL_NAME OPENAI_SERVED_MODEL_NAME_OVERRIDE
    LORA_MODULES LORA_SOURCES LORA_BASE_MODEL LORA_TARGET_MODULES DEFAULT_MM_LORAS
    BASE_PATH LOCAL_CACHE_DIR DOWNLOAD_DIR HANDLER_FILE VLLM_CONFIG_FILE IGNORE_PATTERNS
    TORCH_COMPILE STARTUP_CACHE STARTUP_CACHE_HOME STARTUP_FAULT_IDLE_TIMEOUT VLLM_STARTUP_TIMEOUT
    MAX_CONCURRENCY ALLOW_TRANSFER_PARAMS RUNPOD_REST_URL DOWNLOADER_NUM_THREADS BAKED_MODEL_DIR
    REQUEST_TIMEOUT ENGINE_HANG_TIMEOUT NATIVE_STREAM_FORMAT RAW_OPENAI_OUTPUT ALLOWED_ROUTES
    ALLOW_PRIVATE_MEDIA_URLS ALLOWED_MEDIA_DOMAINS ALLOWED_LOCAL_MEDIA_PATH ALLOWED_ORIGINS
    HOST PORT PORT_HEALTH HEALTH_CHECK_PATH MASTER_ADDR DATA_PARALLEL_ADDRESS DATA_PARALLEL_BACKEND
    RESPONSE_ROLE OPENAI_RESPONSE_ROLE TASK OPTIMIZATION_LEVEL LOG_LEVEL DEVICE_IDS
    SPECULATIVE_CONFIG SPECULATIVE_METHOD SPECULATIVE_MODEL SPEC_MODEL COMPILATION_CONFIG
    HF_OVERRIDES ROPE_SCALING GENERATION_CONFIG OVERRIDE_GENERATION_CONFIG QUANTIZATION_CONFIG
    POOLER_CONFIG OVERRIDE_POOLER_CONFIG STRUCTURED_OUTPUTS_CONFIG REASONING_CONFIG EPLB_CONFIG
    ATTENTION_CONFIG ATTENTION_BACKEND VLLM_ATTENTION_BACKEND MM_ENCODER_ATTN_BACKEND MAMBA_BACKEND
    KERNEL_CONFIG LIMIT_MM_PER_PROMPT MM_PROCESSOR_KWARGS MEDIA_IO_KWARGS LOGITS_PROCESSORS
    TOOL_PARSER_PLUGIN REASONING_PARSER_PLUGIN IO_PROCESSOR_PLUGIN MIDDLEWARE
    WORKER_CLS WORKER_EXTENSION_CLS SCHEDULER_CLS VLLM_PLUGINS VLLM_LOGGING_LEVEL
    OTEL_EXPORTER_OTLP_ENDPOINT OTEL_EXPORTER_OTLP_TRACES_ENDPOINT OTEL_EXPORTER_OTLP_PROTOCOL
    OTEL_EXPORTER_OTLP_TRACES_PROTOCOL OTEL_SERVICE_NAME OTEL_TRACES_SAMPLER OTLP_TRACES_ENDPOINT
    HF_ENDPOINT HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE
    AWS_ENDPOINT_URL AWS_REGION AWS_DEFAULT_REGION AWS_PROFILE TOS_ENDPOINT TOS_REGION
    DOWNLOADER_MODEL_NAME DOWNLOADER_MODEL_URI DOWNLOADER_LOCAL_DIR DOWNLOADER_ALLOW_FILE_SUFFIX
    RUNPOD_POD_ID RUNPOD_ENDPOINT_ID RUNPOD_GPU_NAME RUNPOD_DC_ID RUNPOD_INIT_TIMEOUT
    RUNPOD_ENDPOINT_BASE_URL CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES
    HOSTNAME USER LOGNAME HOME PWD LANG TERM CONDA_DEFAULT_ENV VIRTUAL_ENV_PROMPT NO_PROXY
    """.split()  # noqa: SIM905
)
_LIMIT = re.compile(r"MAX_(JOB|PROMPT|SCHEMA|GRAMMAR)_[A-Z_]+")
_SWITCH = re.compile(r"true|false|[01]", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_HOST = re.compile(r"localhost|\d{1,3}(\.\d{1,3}){3}")
_TOP_FOLDER = re.compile(r"/[\w.-]+(?=/|$)")


def is_plain(name: str, value: str) -> bool:
    """Whether the value of this variable or flag may be shown.

    A URL in such a value may still hold a credential, which `secrets.shown` masks.
    """
    name = name.lstrip("-").replace("-", "_").upper()
    typed_flags, vllms_variables = _vllm_names()
    if name in _NAMES or name in typed_flags or _LIMIT.fullmatch(name):
        return True
    if _NUMBER.fullmatch(value) and (name.startswith("MAX_") or name in vllms_variables):
        return True
    # A base64 key may start with a slash too, so a value counts as a path only if its first folder
    # exists.
    top = _TOP_FOLDER.match(value)
    is_path = bool(top and os.path.isdir(top[0]))
    return is_path or bool(_SWITCH.fullmatch(value) or _HOST.fullmatch(value))


@functools.cache
def _vllm_names() -> tuple[frozenset[str], frozenset[str]]:
    """Returns vLLM's flags that take a boolean, a number or a choice, and vLLM's own variables."""
    facts = json.loads((Path(__file__).parents[1] / "vllm_facts/image_facts.json").read_bytes())
    typed = [f for f in facts["flags"] if f["choices"] or f["kind"] in ("bool", "int", "float")]
    return frozenset(flag["name"].upper() for flag in typed), frozenset(facts["variables"])
