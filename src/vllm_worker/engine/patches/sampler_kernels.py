"""Applies top-k and top-p by sorting, until another process has compiled vLLM's kernels for them.

Those kernels are the slowest that Triton compiles, and there are dozens for each vocabulary and
kind of GPU. vLLM compiles each when it is first needed, while the start or all running jobs wait.
Sorting is vLLM's own method for a GPU without Triton, and keeps the same tokens, except that it
may choose otherwise among equal logits at the cut.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING

from vllm_worker.engine.kernels.side_compiler import SideCompiler
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.system import environment

if TYPE_CHECKING:
    from torch import Tensor

Filter = Callable[..., "Tensor"]

# More than vLLM's warm-up makes, so that a worker whose jobs need no filter compiles none.
CALLS_BEFORE_COMPILING = 200
# Ranks that sample the same rows must change their method at the same step, or their tokens could
# differ. So they go by a count, which is meant to outlast the compiling of one kernel.
CALLS_FOR_A_KERNEL = 5000
# Sorting takes about ten times the memory of the logits, and vLLM may have reserved none for it.
_SORTED_LOGITS = 2 * 2**20
_ALIGNMENT = 16  # Triton compiles another variant for an address that is not a multiple of this


class _NotCompiled(Exception):
    pass


@functools.cache
def install() -> None:
    if environment.is_switched_on(environment.read(), "VLLM_BATCH_INVARIANT"):
        return
    makers: dict[str, Callable[..., object]] = {
        "apply_top_k_top_p_triton": lambda kernels: PatientFilter(kernels, SideCompiler()),
        "register_top_k_top_p_warmups": lambda _: lambda: None,
    }
    replace("sampler_kernels", makers, at_import=True)


class PatientFilter:
    def __init__(self, with_kernels: Filter, compiler: SideCompiler) -> None:
        self._with_kernels, self._compiler = with_kernels, compiler
        self._ready: set[Hashable] = set()
        self._compiled: set[str] = set()
        self._calls = 0
        self._next_try = CALLS_BEFORE_COMPILING

    def __call__(
        self, logits: "Tensor", k: "Tensor | None", p: "Tensor | None", **hints: bool
    ) -> "Tensor":
        """The `hints` of vLLM 0.33 to 0.35 only let it skip kernels, so sorting needs none."""
        case = (_layout(logits), _layout(k), _layout(p), *hints.items())
        if case in self._ready:
            return self._with_kernels(logits, k, p, **hints)
        self._calls += 1
        if self._calls > self._next_try and self._compiler.has_ended(waits=has_other_ranks()):
            try:
                filtered = self._try_kernels(logits, k, p, **hints)
            except _NotCompiled as missing:
                self._compiled.add(str(missing))  # it will be, by the next try
                self._compiler.begin(str(missing))
                self._next_try = self._calls + (CALLS_FOR_A_KERNEL if has_other_ranks() else 0)
            else:
                self._ready.add(case)
                return logits.copy_(filtered)
        return by_sorting(logits, k, p)

    def _try_kernels(
        self, logits: "Tensor", k: "Tensor | None", p: "Tensor | None", **hints: bool
    ) -> "Tensor":
        """It works on a copy, because a kernel may be missing after another has changed rows."""
        copy = logits.new_empty_strided(logits.shape, logits.stride()).copy_(logits)
        hooks: dict[str, Callable[..., object]] = {
            "runtime.jit_cache_hook": lambda _: self._on_new_kernel,
            "runtime.jit_post_compile_hook": lambda _: None,  # vLLM's would warn of a stall
        }
        with replace("missing_kernels", hooks):
            return self._with_kernels(copy, k, p, **hints)

    def _on_new_kernel(self, *, compile: Mapping[str, object], **_: object) -> None:
        """Triton calls this before it reads a kernel from its cache, or else compiles it."""
        if compile["specialization_data"] not in self._compiled:
            raise _NotCompiled(compile["specialization_data"])


def has_other_ranks() -> bool:
    from vllm.distributed import get_world_group

    return bool(get_world_group().world_size > 1)


def _layout(tensor: "Tensor | None") -> Hashable:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % _ALIGNMENT


def by_sorting(logits: "Tensor", k: "Tensor | None", p: "Tensor | None") -> "Tensor":
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    rows, vocabulary = logits.shape
    at_once = max(1, _SORTED_LOGITS // vocabulary)
    for first in range(0, rows, at_once):
        part = slice(first, first + at_once)
        # The kernels take any k from the vocabulary's size up as "all", and sorting does not.
        part_k = None if k is None else k[part].clamp(max=vocabulary)
        logits[part] = apply_top_k_top_p_pytorch(logits[part], part_k, p if p is None else p[part])
    return logits
