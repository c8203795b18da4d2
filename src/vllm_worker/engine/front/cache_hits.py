"""Keeps the counts of cache hits from callers, on the routes where vLLM always gives them.

Such a count tells a caller whether someone else has sent the same text or picture.
"""

import contextlib
import re
from collections.abc import AsyncGenerator
from types import SimpleNamespace
from typing import Any

import prometheus_client
from starlette.responses import Response
from vllm.v1.metrics.prometheus import get_prometheus_registry

from vllm_worker.engine.call import current_call

Outputs = AsyncGenerator[Any, None]

# What was found in a cache, or what was left to compute.
_TELLS_OF_HITS = re.compile(
    "cache_hit|cache_queries|cached|by_source|computed|iteration_tokens|estimated_|kv_block|offload"
)


def hide_cache_hits(app: Any, llm: Any) -> None:
    _filter_metrics(app)
    generate = llm.generate

    def generate_without_hits(*args: Any, **options: Any) -> Outputs:
        call, outputs = current_call.get(), generate(*args, **options)
        return _without_hits(outputs) if call and call.request.path == "/v1/responses" else outputs

    llm.generate = generate_without_hits


async def _without_hits(outputs: Outputs) -> Outputs:
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            output.num_cached_tokens = output.num_cache_creation_tokens = 0
            yield output


def _filter_metrics(app: Any) -> None:
    registry = get_prometheus_registry()

    def metrics() -> Response:
        shown = [family for family in registry.collect() if not _TELLS_OF_HITS.search(family.name)]
        filtered: Any = SimpleNamespace(collect=lambda: shown)
        text = prometheus_client.generate_latest(filtered)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    app.routes[:] = [route for route in app.routes if getattr(route, "path", "") != "/metrics"]
    app.add_api_route("/metrics", metrics, response_model=None)
