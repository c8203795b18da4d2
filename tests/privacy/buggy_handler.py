"""A worker with a bug that a job can ask for. It serves every other job as usual.

The limits are checked inside vLLM's app. There, this raises the exception that the job names.
"""

import builtins

import vllm_worker
from vllm_worker.engine.call import current_call
from vllm_worker.limits import JobLimits

check = JobLimits.check


def buggy(self, *arguments):
    call = current_call.get()
    body = call.request.body.decode() if call else ""
    for kind in ("TypeError", "KeyError", "ValueError"):
        if kind in body:
            raise getattr(builtins, kind)(body)
    return check(self, *arguments)


JobLimits.check = buggy
vllm_worker.start()
