"""Translates the variables of older worker-vllm releases, which RunPod's templates still set."""

from collections.abc import Mapping

from vllm_worker.settings.draft import Draft
from vllm_worker.settings.values import COUNT, TEXT
from vllm_worker.system.variable_text import clean
from vllm_worker.vllm_facts.facts import Flag
from vllm_worker.vllm_facts.flag_names import FlagName

_SPECULATIVE_KEYS = {
    "SPECULATIVE_METHOD": "method",
    "SPECULATIVE_MODEL": "model",
    "NUM_SPECULATIVE_TOKENS": "num_speculative_tokens",
    "SPECULATIVE_DRAFT_TENSOR_PARALLEL_SIZE": "draft_tensor_parallel_size",
    "SPECULATIVE_MAX_MODEL_LEN": "max_model_len",
    "NGRAM_PROMPT_LOOKUP_MIN": "prompt_lookup_min",
    "NGRAM_PROMPT_LOOKUP_MAX": "prompt_lookup_max",
}
# vLLM's own shorthands. They are moved into SPECULATIVE_CONFIG, so that the store has one place to
# look for a draft model.
_SHORTHANDS = {
    FlagName.SPEC_METHOD: "method",
    FlagName.SPEC_MODEL: "model",
    FlagName.SPEC_TOKENS: "num_speculative_tokens",
}
_RENAMED: dict[str, str] = {
    "VLLM_ATTENTION_BACKEND": FlagName.ATTENTION_BACKEND,
    "OVERRIDE_POOLER_CONFIG": FlagName.POOLER_CONFIG,
    "CUDA_GRAPH_SIZES": FlagName.CUDAGRAPH_CAPTURE_SIZES,
}
_ROPE = {
    "ROPE_SCALING": Flag("rope_scaling", "json"),
    "ROPE_THETA": Flag("rope_theta", "float", above=0),
}
_TASKS = {
    "generate": {"runner": "generate"},
    "transcription": {"runner": "generate"},
    "embed": {"runner": "pooling", "convert": "embed"},
    "embedding": {"runner": "pooling", "convert": "embed"},
    "classify": {"runner": "pooling", "convert": "classify"},
    "score": {"runner": "pooling"},
    "reward": {"runner": "pooling"},
}

# Old variable -> what it becomes.
TRANSLATED = {
    **{name: f"{key} in SPECULATIVE_CONFIG" for name, key in _SPECULATIVE_KEYS.items()},
    **{name: flag.upper() for name, flag in _RENAMED.items()},
    **{name: f"{shape.name} in HF_OVERRIDES" for name, shape in _ROPE.items()},
    "TASK": "RUNNER and CONVERT",
}

# Advice -> old variables that have no effect. Any that the installed vLLM still has is read as a
# normal flag.
IGNORED_GROUPS = {
    "Streams need no tuning: the first token is sent at once, the rest as fast as it can be.": (
        "DEFAULT_BATCH_SIZE DEFAULT_MIN_BATCH_SIZE MIN_BATCH_SIZE "
        "DEFAULT_BATCH_SIZE_GROWTH_FACTOR BATCH_SIZE_GROWTH_FACTOR"
    ),
    "Requests are logged only with ENABLE_LOG_REQUESTS=true.": (
        "DISABLE_LOG_REQUESTS DISABLE_LOGGING_REQUEST"
    ),
    "vLLM picks a backend for each request; STRUCTURED_OUTPUTS_CONFIG overrides that.": (
        "GUIDED_DECODING_BACKEND GUIDED_DECODING_DISABLE_FALLBACK "
        "GUIDED_DECODING_DISABLE_ANY_WHITESPACE GUIDED_DECODING_DISABLE_ADDITIONAL_PROPERTIES"
    ),
    "Ray is chosen with DISTRIBUTED_EXECUTOR_BACKEND=ray.": "WORKER_USE_RAY",
    "These are keys of EPLB_CONFIG now.": (
        "EPLB_LOG_BALANCEDNESS EPLB_STEP_INTERVAL EPLB_WINDOW_SIZE NUM_REDUNDANT_EXPERTS"
    ),
    "vLLM no longer has such options.": (
        "CALCULATE_KV_SCALES DEVICE DISABLE_FRONTEND_MULTIPROCESSING "
        "DISABLE_LOGPROBS_DURING_SPEC_DECODING DISABLE_MM_PREPROCESSOR_CACHE ENABLE_LORA_BIAS "
        "ENABLE_MULTIMODAL_ENCODER_DATA_PARALLEL ENABLE_PROMPT_ADAPTER ENABLE_REASONING "
        "LOGITS_PROCESSOR_PATTERN LONG_LORA_SCALING_FACTORS LORA_EXTRA_VOCAB_SIZE "
        "MAX_CONTEXT_LEN_TO_CAPTURE MAX_LONG_PARTIAL_PREFILLS MAX_NUM_PARTIAL_PREFILLS "
        "MAX_PROMPT_ADAPTERS MAX_PROMPT_ADAPTER_TOKEN MAX_SEQ_LEN_TO_CAPTURE NUM_LOOKAHEAD_SLOTS "
        "OVERRIDE_ATTENTION_DTYPE PREEMPTION_CHECK_PERIOD PREEMPTION_CPU_CAPACITY PREEMPTION_MODE "
        "QLORA_ADAPTER_NAME_OR_PATH QUANTIZATION_PARAM_PATH SCHEDULER_DELAY_FACTOR "
        "SPECULATIVE_DISABLE_BY_BATCH_SIZE SPEC_DECODING_ACCEPTANCE_METHOD SWAP_SPACE "
        "TOKENIZER_POOL_EXTRA_CONFIG TOKENIZER_POOL_SIZE TOKENIZER_POOL_TYPE "
        "TYPICAL_ACCEPTANCE_SAMPLER_POSTERIOR_ALPHA TYPICAL_ACCEPTANCE_SAMPLER_POSTERIOR_THRESHOLD "
        "USE_V2_BLOCK_MANAGER DISABLE_CASCADE_ATTN LOG_CONFIG_FILE MAMBA_CACHE_MODE"
    ),
}
IGNORED = {name: advice for advice, names in IGNORED_GROUPS.items() for name in names.split()}


def apply_renamed(draft: Draft, given: Mapping[str, str]) -> None:
    """Call this before the current names are read, so that those take precedence."""
    for name, flag in _RENAMED.items():
        if name in given and flag in draft.facts.flags:
            draft.give(flag, given[name], name)
    if clean(given.get("LOAD_FORMAT", "")).lower() == "bitsandbytes":
        draft.give(FlagName.QUANTIZATION, "bitsandbytes", "LOAD_FORMAT")
    task = clean(given.get("TASK", "auto")).lower()
    for flag, value in _TASKS.get(task, {}).items():
        draft.give(flag, value, "TASK")
    if task not in (*_TASKS, "auto"):
        # Other programs use this name too, so an unknown value must not stop the worker.
        draft.warnings.append(f"TASK is ignored: it is not one of {', '.join(_TASKS)}.")


def apply_speculation(draft: Draft, given: Mapping[str, str]) -> None:
    """Moves the single variables for speculative decoding into SPECULATIVE_CONFIG."""
    shapes = {"method": draft.facts.flags[FlagName.SPEC_METHOD], "model": TEXT}
    values = {
        name: draft.read(shapes.get(key, COUNT), given.get(name), name)
        for name, key in _SPECULATIVE_KEYS.items()
    }
    old = {name: value for name, value in values.items() if value is not None}
    if old and FlagName.SPECULATIVE_CONFIG in draft.flags:
        winner = draft.sources[FlagName.SPECULATIVE_CONFIG]
        draft.warnings.append(f"Ignored: {', '.join(old)}. {winner} is set.")
        old = {}
    for flag, key in _SHORTHANDS.items():
        if flag in draft.flags:
            value, source = draft.flags.pop(flag), draft.sources.pop(flag)
            draft.add_key(FlagName.SPECULATIVE_CONFIG, key, value, source)
    for name, value in old.items():
        draft.add_key(FlagName.SPECULATIVE_CONFIG, _SPECULATIVE_KEYS[name], value, name)
    if old:
        _infer_method(draft)


def apply_rope(draft: Draft, given: Mapping[str, str]) -> None:
    for name, shape in _ROPE.items():
        value = draft.read(shape, given.get(name), name)
        if value:
            draft.add_key(FlagName.HF_OVERRIDES, shape.name, value, name)


def warn_of_ignored(draft: Draft, given: Mapping[str, str]) -> None:
    for advice, names in IGNORED_GROUPS.items():
        present = [n for n in names.split() if n in given and n.lower() not in draft.facts.flags]
        if present:
            draft.warnings.append(f"Ignored: {', '.join(present)}. {advice}")


def _infer_method(draft: Draft) -> None:
    config = draft.flags.pop(FlagName.SPECULATIVE_CONFIG)
    names = draft.sources.pop(FlagName.SPECULATIVE_CONFIG)
    if config.get("model", "").lower() in ("[ngram]", "ngram"):
        del config["model"]
        config.setdefault("method", "ngram")
    if "model" not in config and config.keys() & {"prompt_lookup_min", "prompt_lookup_max"}:
        config.setdefault("method", "ngram")
    if not config.keys() & {"method", "model"}:
        draft.warnings.append(f"Ignored: {names}. Set SPECULATIVE_METHOD or SPECULATIVE_MODEL.")
    elif config.get("method") == "ngram" and "num_speculative_tokens" not in config:
        draft.faults.append(f"{names}: n-gram speculation also needs NUM_SPECULATIVE_TOKENS.")
    else:
        draft.put(FlagName.SPECULATIVE_CONFIG, config, names)
