"""Maps environment variables to vLLM's flags, and detects misspelt variables."""

import functools
import re
from collections.abc import Iterable, Iterator

from vllm_worker.settings.legacy import IGNORED
from vllm_worker.system.wording import nearest
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName

# worker-vllm's names for flags. If both are set, the alias wins over the flag's own name.
ALIASES = {
    "MODEL_REVISION": FlagName.REVISION,
    "TOKENIZER_NAME": FlagName.TOKENIZER,
    "OPENAI_SERVED_MODEL_NAME_OVERRIDE": FlagName.SERVED_MODEL_NAME,
    "CUSTOM_CHAT_TEMPLATE": FlagName.CHAT_TEMPLATE,
    "OPENAI_RESPONSE_ROLE": FlagName.RESPONSE_ROLE,
}
CONFIG_FILE = "VLLM_CONFIG_FILE"
EXTRA_ARGS = "VLLM_EXTRA_ARGS"
# These are read only if NNODES is above 1, because cluster launchers also set them on single
# machines.
MULTI_NODE_FLAGS = (FlagName.NODE_RANK, FlagName.MASTER_ADDR, FlagName.MASTER_PORT)

_LISTENER_FLAG = re.compile(
    r"host|port|uds|api_key|root_path|headless|api_server_count|grpc.*|h11_.*|ssl_.*"
    r"|enable_ssl_refresh|.*uvicorn.*|disable_access_log_for_endpoints|.*_supervisor_.*"
    r"|data_parallel_multi_port_external_lb"
)
_OTHER_TOOLS = ("RUNPOD_", "NVIDIA_", "NV_", "CUDA_", "NCCL_", "AWS_", "TOS_", "DOWNLOADER_")
_MISTAKEN = {
    "MODEL": "MODEL_NAME",
    "MODEL_ID": "MODEL_NAME",
    "MODEL_PATH": "MODEL_NAME",
    "HF_MODEL_ID": "MODEL_NAME",
    "VLLM_MODEL": "MODEL_NAME",
    "HUGGINGFACE_TOKEN": "HF_TOKEN",
    "HUGGING_FACE_TOKEN": "HF_TOKEN",
    "HF_ACCESS_TOKEN": "HF_TOKEN",
    "HF_API_TOKEN": "HF_TOKEN",
    "STARTUP_TIMEOUT": "VLLM_STARTUP_TIMEOUT",
    "EXTRA_ARGS": EXTRA_ARGS,
}


@functools.cache
def is_listener_flag(name: str) -> bool:
    """Whether the flag configures the socket of `vllm serve`, which the worker never opens."""
    return bool(_LISTENER_FLAG.fullmatch(name))


def flag_variables(facts: Facts) -> dict[str, str]:
    """Returns {variable: flag}, with one variable for each long option of a settable flag."""
    return {
        _variable(option): name
        for name, flag in facts.flags.items()
        if name not in (FlagName.MODEL, FlagName.CONFIG, FlagName.HF_TOKEN)
        and not is_listener_flag(name)
        for option in flag.options
        if option.startswith("--")
    }


def opposite_variables(facts: Facts) -> dict[str, str]:
    """Returns {variable: flag} for the variables that negate a flag.

    From 0.35 on, vLLM has a DISABLE_X for each ENABLE_X, and the reverse.
    """
    return {
        _variable(option): name
        for name, flag in facts.flags.items()
        if not is_listener_flag(name)
        for option in flag.negations
        # Old templates carry DISABLE_LOG_REQUESTS=false, which must not put prompts in the log.
        if not option.startswith("--no-") and _variable(option) not in IGNORED
    }


@functools.cache
def _variable(option: str) -> str:
    return option.removeprefix("--").replace("-", "_").upper()


def near_misses(
    given: Iterable[str], settable: set[str], known: set[str]
) -> Iterator[tuple[str, str]]:
    """Yields each variable that nothing reads, with the one that was probably meant."""
    letters = {name: set(name) for name in sorted(settable)}
    for name in given:
        if name in settable or name in known or name.startswith(_OTHER_TOOLS):
            continue
        spelled = name.strip().lstrip("-").upper().replace("-", "_")
        exact = [n for n in (spelled, spelled.removeprefix("VLLM_")) if n in settable]
        if spelled in _MISTAKEN:
            yield name, _MISTAKEN[spelled]
        elif exact:
            yield name, exact[0]
        else:
            # Comparing every pair in full would add a tenth of a second to each start.
            own = set(spelled)
            alike = [
                other
                for other, theirs in letters.items()
                if abs(len(other) - len(spelled)) <= 3 and len(own ^ theirs) <= 3
            ]
            match = nearest(spelled, alike, cutoff=0.87)
            if match:
                yield name, match
