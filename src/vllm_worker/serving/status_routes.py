"""The jobs that the worker answers itself when the owner has a handler. None of them generates."""

from vllm_worker.jobs.request import Json

_ROUTES = ("/worker/status", "/v1/models")
_ROUTE_KEYS = ("route", "openai_route")
_EMPTY: tuple[object, ...] = (None, {}, "", "GET")


def status_input(job_input: object) -> Json | None:
    """The input to run if the job asks for one of those routes and for nothing else.

    It is made here, so nothing of the caller's gets past the handler.
    """
    if not isinstance(job_input, dict):
        return None
    given = [(key, value) for key, value in job_input.items() if value not in _EMPTY]
    is_known = job_input.keys() <= {*_ROUTE_KEYS, "body", "openai_input", "method"}
    if is_known and len(given) == 1 and given[0][0] in _ROUTE_KEYS and given[0][1] in _ROUTES:
        return {"route": given[0][1]}
    return None
