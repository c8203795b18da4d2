"""What `make rehearse` runs: every family, GPU and release, though not in every combination."""

import itertools

from testbed.rehearsal.families import FAMILIES
from testbed.rehearsal.installation import PINNED
from testbed.rehearsal.stage import ADA, AMPERE, BLACKWELL, BLACKWELL_RTX, HOPPER
from vllm_worker.engine.versions import TESTED

GPUS = {"ampere": AMPERE, "ada": ADA}
GPUS |= {"hopper": HOPPER, "blackwell": BLACKWELL, "blackwell-rtx": BLACKWELL_RTX}
GPUS |= {f"2x{name}": gpus.times(2) for name, gpus in GPUS.items()}
*BETWEEN, NEWEST = (f"{major}.{minor}.0" for major, minor in TESTED[1:])


def cases(versions=None, gpus=None, families=None):
    """With any of the three given, all their combinations."""
    if versions or gpus or families:
        return list(itertools.product(versions or [PINNED], gpus or ["ada"], families or FAMILIES))
    return [
        *itertools.product([PINNED, NEWEST], ["ada"], FAMILIES),
        *itertools.product([PINNED], ["ampere"], ["llama", "awq", "fp8", "gptoss"]),
        *itertools.product([PINNED], ["hopper"], ["llama", "fp8moe", "awq"]),
        *itertools.product([PINNED], ["blackwell", "blackwell-rtx"], ["llama", "gptq"]),
        *itertools.product([PINNED], ["2xhopper", "2xblackwell"], ["llama"]),
        (PINNED, "2xada", "qwen3moe"),
        *itertools.product(BETWEEN, ["ada", "2xhopper"], ["llama"]),
        *itertools.product([NEWEST], ["2xhopper", "blackwell"], ["llama"]),
    ]
