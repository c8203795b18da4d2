"""Raises vLLM's limit of four stop strings, which chat front ends pass in an ordinary chat."""

from vllm import envs

# Each is looked for after every token, on the loop that all jobs share.
MOST_STOP_STRINGS = 128


def allow_more_stop_strings() -> None:
    """Call this before vLLM's request classes are imported: they read the limit once."""
    # Not in the environment, which vLLM hashes: every stored compile cache would be a miss.
    if not envs.is_set("VLLM_MAX_STOP_STRINGS"):
        envs.VLLM_MAX_STOP_STRINGS = MOST_STOP_STRINGS
