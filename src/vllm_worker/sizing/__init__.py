"""Estimates the GPU memory that a model needs, from its config and its files' sizes."""

from vllm_worker.sizing.bounds import check_bounds
from vllm_worker.sizing.fit import check_fit
from vllm_worker.sizing.overrides import with_overrides
from vllm_worker.sizing.parallel import default_tensor_parallel, tensor_parallel_size
from vllm_worker.sizing.weights import Weights

__all__ = [
    "Weights",
    "check_bounds",
    "check_fit",
    "default_tensor_parallel",
    "tensor_parallel_size",
    "with_overrides",
]
