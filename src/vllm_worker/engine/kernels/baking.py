"""Compiles, with no GPU, the Triton kernels that every model runs at its start.

common_kernels.json lists them for each release of vLLM, as `make kernels` saw them on the null GPU.
Triton keys its cache by a kernel's source, so an entry that is out of date is only a miss.
"""

import json
import logging
import shutil
from pathlib import Path

from vllm_worker.engine.kernels.compiler import compile_kernel
from vllm_worker.system import environment

logger = logging.getLogger(__name__)

LIST = Path(__file__).with_name("common_kernels.json")
# Each compute capability on RunPod, and the one that its kernels were seen on. vLLM launches some
# kernels in another way from Hopper on.
SEEN_ON = {80: 89, 86: 89, 89: 89, 90: 90, 100: 90, 103: 90, 120: 90}


def folder_for(baked: Path, capability: int) -> Path:
    return baked / f"triton-{capability}"


def bake_kernels(baked: Path, release: str) -> int:
    """Returns how many were compiled. vLLM must have been imported as `WITHOUT_GPU` says."""
    listed = json.loads(LIST.read_text()).get(release, {})
    count = 0
    for capability, seen_on in SEEN_ON.items():
        folder = folder_for(baked, capability)
        shutil.rmtree(folder, ignore_errors=True)
        environment.write({"TRITON_CACHE_DIR": str(folder)})
        target = {"backend": "cuda", "arch": capability, "warp_size": 32}
        for kernel in listed.get(str(seen_on), ()):
            try:
                compile_kernel(json.dumps({**kernel, "key": str(count), "target": target}))
                count += 1
            except Exception as error:  # the worker then compiles it, as vLLM would
                logger.warning("%s was not compiled: %r", kernel["name"], error)
    return count
