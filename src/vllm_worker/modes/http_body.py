"""Reads a request's body, from a client that may be slow or may never finish."""

import tempfile

from vllm_worker.codes import Code
from vllm_worker.engine.call import Headers, Receive
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.limits import JobLimits
from vllm_worker.serving.running_job import JobEnded
from vllm_worker.system import timers

STALL_SECONDS = 60
BODY_SECONDS = 300
_IN_MEMORY_BYTES = 256 * 2**10


async def read_body(receive: Receive, headers: Headers, limits: JobLimits) -> bytes:
    length = dict(headers).get(b"content-length", b"")
    if length.isdigit():
        limits.check("max_job_bytes", int(length), "bytes")
    try:
        # Unfinished bodies wait on disk, so that any number of them takes little memory.
        with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as body:
            async with timers.timeout(BODY_SECONDS):
                more = True
                while more:
                    async with timers.timeout(STALL_SECONDS):
                        message = await receive()
                    if message["type"] == "http.disconnect":
                        raise JobEnded
                    body.write(message.get("body", b""))
                    limits.check("max_job_bytes", body.tell(), "bytes or more")
                    more = message.get("more_body", False)
            body.seek(0)
            return body.read()
    except TimeoutError:
        problem = f"The body stalled for {STALL_SECONDS} s, or took over {BODY_SECONDS} s."
        raise WorkerError(Code.REQUEST_TIMEOUT, problem, "Send it again.", status=408) from None
    except OSError as error:
        problem = f"The body could not be kept in {tempfile.gettempdir()}: {error.strerror}."
        raise WorkerError(Code.DISK_FULL, problem, "Send it again.", Blame.HOST) from None
