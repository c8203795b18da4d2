"""vLLM runs this in each of its processes. It gives spawned ones what forked ones inherit."""

import multiprocessing

from vllm_worker.engine import child_faults
from vllm_worker.processes import die_with_parent


def load() -> None:
    if not child_faults.is_collecting():  # a vLLM that this worker did not start
        return
    child_faults.install()
    if multiprocessing.parent_process() is not None:
        die_with_parent()
