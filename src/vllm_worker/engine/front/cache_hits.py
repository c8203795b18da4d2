"""Keeps the counts of cache hits from callers, on the routes where vLLM always reports them.

Such a count tells a caller whether someone else has sent the same text or image.
"""

import re

import prometheus_client
from fastapi import FastAPI
from prometheus_client.registry import Collector
from starlette.responses import Response
from vllm.v1.metrics.prometheus import get_prometheus_registry

from vllm_worker.engine.call import Call
from vllm_worker.engine.front.own_routes import add_route_in_front
from vllm_worker.engine.front.protocols import Output

# These metrics count what was found in a cache, or what was left to compute.
_TELLS_OF_HITS = re.compile(
    "cache_hit|cache_queries|cached|by_source|computed|iteration_tokens|estimated_|kv_block|offload"
)


def clear_cache_hits(call: Call, output: Output) -> None:
    if call.request.path == "/v1/responses":
        output.num_cached_tokens = output.num_cache_creation_tokens = 0


class _FilteredMetrics(Collector):
    def __init__(self, registry: Collector) -> None:
        self._registry = registry

    def collect(self) -> list[prometheus_client.Metric]:
        families = self._registry.collect()
        return [family for family in families if not _TELLS_OF_HITS.search(family.name)]


def filter_metrics(app: FastAPI) -> None:
    filtered = _FilteredMetrics(get_prometheus_registry())

    def metrics() -> Response:
        text = prometheus_client.generate_latest(filtered)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    # vLLM also mounts an app there, which answers every path that starts with /metrics.
    app.routes[:] = [route for route in app.routes if getattr(route, "path", "") != "/metrics"]
    add_route_in_front(app, "/metrics", metrics)
