"""Raises vLLM's limits on the stop strings and prompts of a request, unless the owner set them.

The values are not put in the environment. vLLM hashes that, so every stored compile cache would
become a miss.
"""

import sys
from collections.abc import Callable

from vllm import envs

from vllm_worker.engine.patches.replacing import replace

# vLLM allows four, and chat front ends send more than that in an ordinary chat. Each one is looked
# for after every token, on the event loop that all jobs share.
MOST_STOP_STRINGS = 128


def raise_request_limits(most_prompts: int = sys.maxsize) -> None:
    """Call this before vLLM's request classes are imported, since some read the limits only once.

    Call it again with MAX_JOB_SEQUENCES, once that is known.
    """
    replace(
        "request_limits",
        {
            "VLLM_MAX_STOP_STRINGS": _unless_set("VLLM_MAX_STOP_STRINGS", MOST_STOP_STRINGS),
            "VLLM_MAX_COMPLETION_PROMPTS": _unless_set("VLLM_MAX_COMPLETION_PROMPTS", most_prompts),
        },
    )


def _unless_set(variable: str, ours: int) -> Callable[[int], int]:
    return lambda present: present if envs.is_set(variable) else ours
