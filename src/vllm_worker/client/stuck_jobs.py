"""Says why an endpoint does not answer, from its settings, its workers and their logs."""

import contextlib

from vllm_worker.client.rest import Endpoint, RestClient
from vllm_worker.client.variables import without_secrets
from vllm_worker.errors import WorkerError
from vllm_worker.system.wording import shorten

_LOG_LINES = 15
# Each status of a worker with its meaning, the most telling first.
_CAUSES = {
    "UNHEALTHY": "A worker fails or exits at its start.",
    "INITIALIZING": "A worker is still pulling the image or starting.",
    "RUNNING": "A worker is running, but is still starting or is busy with other jobs.",
    "IDLE": "A worker is idle but takes no job. Check the endpoint's image and start command.",
    "THROTTLED": "RunPod has no free GPU for it. Add a pool, or drop the volume's data centre.",
}
_NO_WORKER = (
    "RunPod has started no worker. No host may have these GPUs with this CUDA version, or the "
    "account may be out of credit or workers."
)


def explain_wait(rest: RestClient, endpoint: Endpoint) -> str:
    """Empty if RunPod does not say."""
    with contextlib.suppress(WorkerError):
        workers = rest.workers(endpoint["id"])
        for status, cause in _CAUSES.items():
            for worker in (each for each in workers if each["status"] == status):
                lines = rest.log_of(endpoint["id"], worker["id"], _LOG_LINES)
                log = _for_the_terminal(lines, endpoint.get("env") or {})
                return f"{cause} The log of {worker['id']} ends:{log}" if log else cause
        return "" if workers else _NO_WORKER
    return ""


def _for_the_terminal(lines: list[str], variables: dict[str, str]) -> str:
    """Secrets are masked first, because one that is cut or escaped would no longer be found."""
    masked = without_secrets("\n".join(lines), variables)
    return "".join(f"\n  {shorten(ascii(line)[1:-1], 300)}" for line in masked.splitlines())
