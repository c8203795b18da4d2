"""Finds the route for a path, and decides whether callers may use it."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import unquote, urlencode

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.jobs.refusals import invalid, quote, refuse
from vllm_worker.jobs.request import (
    AUDIO,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    ONE_MODEL,
    RESPONSES,
    JobContext,
)
from vllm_worker.system.wording import nearest

# These are allow-lists, so a route that a new vLLM adds is closed until it is listed.
INFERENCE_ROUTES = frozenset(
    {CHAT, f"{CHAT}/batch", COMPLETIONS, RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens"}
    | {"/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/generative_scoring"}
    | {"/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank", "/cohere/v2/chat"}
    | {"/tokenize", "/detokenize", *AUDIO}
)
_OPEN_ROUTES = INFERENCE_ROUTES | {
    *("/v1/models", "/health", "/ping", "/version", "/load", "/metrics", "/tokenizer_info"),
    *(
        "/worker/status",
        ONE_MODEL,
        RESPONSES + "/{response_id}",
        RESPONSES + "/{response_id}/cancel",
    ),
}

_PATH = re.compile(r"(/[\w~:@-][\w.~:@-]*)+", re.ASCII)
_QUERY = re.compile(r"[!-~]*")
_MAX_TARGET_CHARACTERS = 2048


@dataclass(frozen=True)
class Target:
    method: str
    path: str
    query: str
    route: str
    model: str | None = None  # if the path names one


def find_target(address: str, method: str | None, has_body: bool, context: JobContext) -> Target:
    """Resolves "path?query". If `method` is None, it is chosen by the route and by `has_body`."""
    path, _, query = address.strip().partition("?")
    path = "/" + path.strip("/")
    if len(address) > _MAX_TARGET_CHARACTERS or not _QUERY.fullmatch(query):
        raise invalid(
            "The route is too long, or its query holds characters that a URL cannot.",
            f"Percent-encode the query and keep it under {_MAX_TARGET_CHARACTERS} characters.",
        )
    model = None
    models = "/v1/models/"
    if path.startswith(models) and ONE_MODEL in context.routes:
        # A model's name may have any character in it, so it is passed as a query parameter.
        model = unquote(path.removeprefix(models).encode(errors="replace"))
        path, query = f"{models}-", urlencode({"name": model})
    route = _match(path, context)
    if route is None:
        raise _unknown_route(path, context)
    if not _is_open(route, path, context):
        raise refuse(
            Code.ROUTE_NOT_ALLOWED,
            f"{route} is not open to callers: only inference and read-only routes are.",
            "The endpoint's owner can open it by adding it to ALLOWED_ROUTES.",
        )
    methods = context.routes[route]
    if method is None:
        preferred = ("POST", "GET") if has_body else ("GET", "POST")
        method = next((name for name in preferred if name in methods), preferred[0])
    if method not in methods:
        raise refuse(
            Code.METHOD_NOT_ALLOWED,
            f"{route} does not take the method {quote(method)}.",
            f"Use {' or '.join(sorted(methods))}.",
        )
    return Target(method, path, query, route, model)


def _match(path: str, context: JobContext) -> str | None:
    if not _PATH.fullmatch(path):
        return None
    if path in context.routes:
        return path
    segments = path.split("/")
    for route in context.routes:
        wanted = route.split("/")
        if len(wanted) == len(segments) and all(
            want == have or want.startswith("{")
            for want, have in zip(wanted, segments, strict=True)
        ):
            return route
    return None


def _is_open(route: str, path: str, context: JobContext) -> bool:
    return route in _OPEN_ROUTES or any(fnmatchcase(path, glob) for glob in context.allowed_routes)


def _unknown_route(path: str, context: JobContext) -> WorkerError:
    routes = sorted(route for route in context.routes if _is_open(route, route, context))
    match = nearest(path, routes, cutoff=0.8)
    guess = f"Did you mean {match}? " if match else ""
    return refuse(
        Code.UNKNOWN_ROUTE,
        f"{quote(path)} is not a route of this worker with this model.",
        f"{guess}Its routes are: {', '.join(routes)}.",
    )
