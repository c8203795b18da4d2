"""Compiles, with no GPU, the Triton kernels that every model runs at its start.

common_kernels.json lists them for each release of vLLM, as `make kernels` saw them on the null GPU.
Triton keys its cache by a kernel's source, so an entry that is out of date is only a miss.
"""

import functools
import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

from vllm_worker.engine.kernels.compiler import WITHOUT_GPU, compile_kernel
from vllm_worker.system import environment
from vllm_worker.system.child_process import Child, Report

logger = logging.getLogger(__name__)

LIST = Path(__file__).with_name("common_kernels.json")
# Each compute capability on RunPod, and the one that its kernels were seen on. vLLM launches some
# kernels in another way from Hopper on.
SEEN_ON = {80: 89, 86: 89, 89: 89, 90: 90, 100: 90, 103: 90, 120: 90}
_BLACKWELL = 100


def folder_for(baked: Path, capability: int) -> Path:
    return baked / f"triton-{capability}"


def bake_kernels(baked: Path, release: str) -> int:
    """Returns how many were compiled."""
    for capability in SEEN_ON:
        shutil.rmtree(folder_for(baked, capability), ignore_errors=True)
    passes = [(list(SEEN_ON), WITHOUT_GPU)]
    ptxas = shutil.which("ptxas")
    if ptxas:  # an import of FlashInfer may have Triton use it for Blackwell, under other keys
        blackwell = [capability for capability in SEEN_ON if capability >= _BLACKWELL]
        passes.append((blackwell, WITHOUT_GPU | {"TRITON_PTXAS_BLACKWELL_PATH": ptxas}))
    listed = json.loads(LIST.read_text()).get(release, {})
    # Each in a process of its own, as Triton and vLLM read these variables only once.
    work = (functools.partial(_bake, baked, listed, *each) for each in passes)
    return sum(Child[int]("compiles kernels", each).result() for each in work)


def _bake(
    baked: Path,
    listed: Mapping[str, list[dict[str, object]]],
    capabilities: list[int],
    variables: Mapping[str, str],
    report: Report[int],
) -> None:
    count = 0
    for capability in capabilities:
        environment.write({**variables, "TRITON_CACHE_DIR": str(folder_for(baked, capability))})
        target = {"backend": "cuda", "arch": capability, "warp_size": 32}
        for kernel in listed.get(str(SEEN_ON[capability]), ()):
            try:
                compile_kernel(json.dumps({**kernel, "key": str(count), "target": target}))
                count += 1
            except Exception as error:  # the worker then compiles it, as vLLM would
                logger.warning("%s was not compiled: %r", kernel["name"], error)
    report(count)
