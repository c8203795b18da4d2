import subprocess
import sys
from typing import Any

from testbed.harness import ROOT, Endpoint, worker_environment

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 8}


def output_of(endpoint: Endpoint, job: object) -> Any:
    """The one output of a job that must succeed."""
    reply = endpoint.runsync(job)
    assert reply["status"] == "COMPLETED", reply
    (output,) = reply["output"]
    return output


def streamed(endpoint: Endpoint, job: dict[str, Any]) -> list[Any]:
    """What a reader of /stream gets from a job that must succeed."""
    job_id = endpoint.run(job)
    outputs = list(endpoint.stream(job_id))
    assert endpoint.status(job_id)["status"] == "COMPLETED", endpoint.status(job_id)
    return outputs


def chat_text(chunks: Any) -> str:
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def printed_by(endpoint: Endpoint, *arguments: object) -> str:
    """What Python prints for these arguments, as a client of the endpoint."""
    variables = worker_environment(ENDPOINT_URL=endpoint.url, RUNPOD_API_KEY="local", NO_PROXY="*")
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=variables, cwd=ROOT, text=True, timeout=300)


def checked(endpoint: Endpoint) -> str:
    return printed_by(endpoint, "-m", "vllm_worker", "check", endpoint.url)
