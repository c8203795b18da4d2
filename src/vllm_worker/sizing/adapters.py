"""Estimates the GPU memory that vLLM reserves for LoRA adapters, whether or not any is loaded."""

from vllm_worker.sizing.config import Config, Flags, count, expert_count, text_model
from vllm_worker.sizing.layer_kinds import with_defaults
from vllm_worker.vllm_facts.flag_names import FlagName

# The adapters in one batch and their rank, best first. A higher rank refuses fewer adapters.
_ROOMS = ((4, 64), (2, 64), (1, 64), (1, 32), (1, 16))
_MOST_BYTES = 8 * 2**30
_NUMBER_BYTES = 2


def adapter_bytes(config: Config, adapters: int, rank: int) -> int:
    """Each linear layer gets rank x (inputs + outputs) numbers for each adapter."""
    text = with_defaults(text_model(config))
    width = count(text, "hidden_size", "n_embd", "d_model")
    inner = count(text, "intermediate_size") or 4 * width
    experts = expert_count(config)
    if experts:
        inner = count(text, "moe_intermediate_size") or inner
    a_layer = 4 * 2 * width + max(1, experts) * 3 * (width + inner)
    layers = count(text, "num_hidden_layers", "n_layer", "num_layers")
    return layers * a_layer * rank * adapters * _NUMBER_BYTES


def reserved_for_adapters(config: Config, flags: Flags) -> int:
    if not flags.get(FlagName.ENABLE_LORA):
        return 0
    adapters, rank = flags.get(FlagName.MAX_LORAS, 1), flags.get(FlagName.MAX_LORA_RANK, 16)
    return adapter_bytes(config, adapters, rank)


def usual_room(config: Config, adapters: int | None, rank: int | None) -> tuple[int, int]:
    """MAX_LORAS and MAX_LORA_RANK, where the owner has not set them.

    Every expert has layers of its own, so the room that suits a dense model can take tens of GB.
    """
    rooms = [(adapters or some, rank or high) for some, high in _ROOMS]
    fitting = (room for room in rooms if adapter_bytes(config, *room) <= _MOST_BYTES)
    return next(fitting, rooms[-1]) if expert_count(config) else rooms[0]
