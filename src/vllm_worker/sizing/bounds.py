"""Refuses a MAX_MODEL_LEN or TENSOR_PARALLEL_SIZE that the model's config clearly rules out.

Where the config is not clear, vLLM decides later.
"""

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.sizing.config import Config, Flags, count, section, text_model
from vllm_worker.sizing.overrides import with_overrides
from vllm_worker.vllm_facts.flag_names import FlagName

_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length"),
    *("max_target_positions", "max_sequence_length", "max_seq_length", "seq_len"),
)
_NOT_STRETCHED = ("llama3", "su", "longrope", "default")


def longest_context(config: Config) -> int:
    """Returns the longest context that the config allows, or 0 if it does not say.

    The result may be above vLLM's own limit, but is never below it.
    """
    text = text_model(config)
    length = max(count(text, key) for key in _LENGTH_KEYS)
    if not length:
        return 0
    rope = section(text, "rope_scaling", "rope_parameters")
    for scheme in (rope, *(section(rope, kind) for kind in rope)):
        factor, kind = scheme.get("factor"), scheme.get("rope_type") or scheme.get("type")
        if isinstance(factor, int | float) and kind not in _NOT_STRETCHED:
            original = count(scheme, "original_max_position_embeddings") if kind == "yarn" else 0
            length = max(length, int((original or length) * factor))
    return length


def check_bounds(config: Config, flags: Flags, *, may_be_longer: bool) -> None:
    if "auto_map" in config:
        return
    config = with_overrides(config, flags)
    longest, asked = longest_context(config), flags.get(FlagName.MAX_MODEL_LEN, 0)
    if 0 < longest < asked and not may_be_longer:
        raise WorkerError(
            Code.MAX_MODEL_LEN_TOO_LARGE,
            f"MAX_MODEL_LEN is {asked}, and the model's config allows {longest}.",
            f"Set MAX_MODEL_LEN={longest} or less, or unset it for the most that fits.",
            Blame.DEPLOYMENT,
        )
    heads = count(text_model(config), "num_attention_heads", "n_head")
    size = flags.get(FlagName.TENSOR_PARALLEL_SIZE, 1)
    if heads % size:
        sizes = ", ".join(str(each) for each in range(1, 17) if heads % each == 0)
        raise WorkerError(
            Code.INVALID_SETTINGS,
            f"TENSOR_PARALLEL_SIZE is {size}, which does not divide the model's {heads} heads.",
            f"Set it to one of {sizes}, or unset it.",
            Blame.DEPLOYMENT,
        )
