"""What a model needs of the GPUs, from its config and the sizes of its files. No I/O."""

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
