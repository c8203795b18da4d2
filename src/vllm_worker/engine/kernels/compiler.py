"""Compiles Triton kernels into Triton's cache, for a named kind of GPU. It needs no GPU.

As a program, it reads one kernel from each line of its input, and prints a line when that is done.
"""

import importlib
import json
import os
import select
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from triton.backends.compiler import GPUTarget

DONE = b"compiled\n"
# vLLM turns Triton off if it finds no GPU, unless this says that none is expected.
WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": ""}
_IDLE_SECONDS = 120


@dataclass(frozen=True)
class _NamedGpu:
    """Takes the place of Triton's driver, which would open CUDA only to name the GPU."""

    target: "GPUTarget"

    def get_current_device(self) -> str:
        return str(self.target)  # Triton keeps its state apart for each device

    def get_current_target(self) -> "GPUTarget":
        return self.target


def compile_kernel(specialization: str) -> None:
    """`specialization` is Triton's own JSON for one variant of a kernel on one kind of GPU."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    described = json.loads(specialization)
    module, _, name = described["name"].rpartition(".")
    kernel = getattr(importlib.import_module(module), name)
    while not isinstance(kernel, JITFunction):  # a wrapper of vLLM's, or Triton's heuristics
        kernel = vars(kernel).get("kernel") or kernel.fn
    driver.set_active(_NamedGpu(GPUTarget(**described["target"])))
    kernel.preload(specialization)


def main() -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # libraries print there
    os.nice(10)
    # It holds as much memory as an import of vLLM, so it does not wait for long.
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
        line = sys.stdin.readline()
        if not line:
            return
        compile_kernel(line)
        os.write(answers, DONE)


if __name__ == "__main__":
    main()
