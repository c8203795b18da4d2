"""The routes of vLLM's app, as one flat list on every version of FastAPI."""

import fastapi
from starlette.routing import Route

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError


def flatten_routes(app: fastapi.FastAPI) -> None:
    """Newer versions of FastAPI keep each included router as a single entry of `app.routes`.

    The worker's guards go through that list, and would miss the routes inside such an entry.
    """
    contexts = getattr(fastapi.routing, "iter_route_contexts", None)
    if contexts:
        found = list(contexts(app.routes))
        if not all(map(_stands_alone, found)):
            raise _unsupported("the worker cannot reach the routes of a router with a prefix")
        app.routes[:] = [context.original_route for context in found]
    if not any("POST" in methods for methods in methods_by_path(app).values()):
        raise _unsupported("the worker finds none of vLLM's routes")


def _stands_alone(context: object) -> bool:
    """False if the route gets a prefix or dependencies from the way its router was included."""
    route = getattr(context, "original_route", None)
    return all(
        getattr(context, name, None) == getattr(route, name, None)
        for name in ("path", "dependencies")
    )


def methods_by_path(app: fastapi.FastAPI) -> dict[str, frozenset[str]]:
    found: dict[str, frozenset[str]] = {}
    for route in app.routes:
        if isinstance(route, Route) and route.methods:
            found[route.path] = found.get(route.path, frozenset()) | route.methods
    return found


def _unsupported(problem: str) -> WorkerError:
    return WorkerError(
        Code.VLLM_UNSUPPORTED,
        f"With FastAPI {fastapi.__version__}, {problem}.",
        "Install the version of FastAPI that vLLM requires. `pip check` names it.",
        Blame.DEPLOYMENT,
    )
