"""Whether spans are sent, and the W3C headers that tie them to a caller's trace.

OpenTelemetry is imported only if the owner has named a collector.
"""

import logging
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from vllm_worker.jobs.nested_fields import TRACE_FIELDS
from vllm_worker.system.variable_text import clean

if TYPE_CHECKING:
    from vllm_worker.serving.spans import Spans

logger = logging.getLogger(__name__)

GRPC, HTTP = "grpc", "http/protobuf"
_GRPC_PORT = ":4317"
_FORMS = {
    "traceparent": re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}"),
    "tracestate": re.compile(r"[ -~]{1,512}"),
}

spans: "Spans | None" = None


def collector_in(variables: Mapping[str, str]) -> tuple[str, str] | None:
    """The collector's URL and protocol."""

    def read(name: str) -> str:
        return clean(variables.get(f"OTEL_{name}", ""))

    own, shared = read("EXPORTER_OTLP_TRACES_ENDPOINT"), read("EXPORTER_OTLP_ENDPOINT")
    is_off = read("SDK_DISABLED").lower() == "true" or read("TRACES_EXPORTER").lower() == "none"
    if is_off or not (own or shared):
        return None
    usual = GRPC if _GRPC_PORT in (own or shared) else HTTP
    protocol = read("EXPORTER_OTLP_TRACES_PROTOCOL") or read("EXPORTER_OTLP_PROTOCOL") or usual
    return own or (shared if protocol == GRPC else f"{shared.rstrip('/')}/v1/traces"), protocol


def start(variables: Mapping[str, str]) -> None:
    """Call it once the engine has been forked, as it starts threads."""
    global spans
    collector = collector_in(variables)
    if spans or not collector:
        return
    try:
        from vllm_worker.serving.spans import Spans

        spans = Spans(*collector, samples_all="OTEL_TRACES_SAMPLER" not in variables)
    except Exception as error:  # jobs matter more than their spans
        logger.error("no spans are sent. Correct the OTEL_ variables: %s", error)


def finish() -> None:
    if spans:
        spans.send_now(wait_seconds=2)


def trace_fields_in(*places: object) -> dict[str, str]:
    """Of the first place that has a valid traceparent. As the W3C asks, a bad one is skipped."""
    for place in places:
        given = {name: place.get(name) for name in TRACE_FIELDS} if isinstance(place, dict) else {}
        valid = {n: v for n, v in given.items() if isinstance(v, str) and _FORMS[n].fullmatch(v)}
        if "traceparent" in valid:
            return valid
        if given.get("traceparent"):
            logger.warning("The job's traceparent is not valid, so it starts a new trace.")
    return {}
