"""Makes a span of each job and each start, and sends them with OpenTelemetry's SDK."""

import json
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from vllm_worker import __version__
from vllm_worker.jobs.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from vllm_worker.serving.tracing import GRPC, HTTP
from vllm_worker.system import environment

_PROPAGATOR = TraceContextTextMapPropagator()
_OPERATIONS = {
    **dict.fromkeys((CHAT, MESSAGES, RESPONSES), "chat"),
    COMPLETIONS: "text_completion",
    "/v1/embeddings": "embeddings",
}
# The keys of a job's log line, by their names in OpenTelemetry's conventions.
_ATTRIBUTES = {
    "id": "faas.invocation_id",
    "route": "http.route",
    "model": "gen_ai.request.model",
    "user": "user.id",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "outcome": "vllm_worker.outcome",
}


class Spans:
    def __init__(self, url: str, protocol: str, *, samples_all: bool) -> None:
        own = {"service.name": "vllm-worker", "service.version": __version__}
        own["service.instance.id"] = environment.shared("RUNPOD_POD_ID") or os.uname().nodename
        given = Resource.create()
        is_named = not str(given.attributes["service.name"]).startswith("unknown_service")
        resource = Resource(own).merge(given) if is_named else given.merge(Resource(own))
        # By the SDK's default, a caller could hide its job with a traceparent that is not sampled.
        sampler = sampling.ALWAYS_ON if samples_all else None
        self._provider = TracerProvider(sampler, resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(url, protocol)))
        self._tracer = self._provider.get_tracer("vllm_worker", __version__)
        self._open_jobs = 0
        self._is_due = threading.Event()
        threading.Thread(target=self._send_when_due, name="spans", daemon=True).start()

    def begin_job(
        self, seconds_ago: float, parent: Mapping[str, str]
    ) -> tuple[trace.Span, dict[str, str]]:
        """Returns the span, and the headers that put other spans below it."""
        context = _PROPAGATOR.extract(dict(parent), Context())
        span = self._tracer.start_span(
            "job", context, trace.SpanKind.SERVER, start_time=_nanoseconds_ago(seconds_ago)
        )
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, trace.set_span_in_context(span))
        self._open_jobs += 1
        return span, headers

    def end_job(self, span: trace.Span, line: Mapping[str, Any]) -> None:
        """`line` is the job's log line."""
        attributes = {name: line[key] for key, name in _ATTRIBUTES.items()}
        attributes["gen_ai.operation.name"] = _OPERATIONS.get(line["route"])
        attributes["gen_ai.provider.name"] = "vllm"
        if line["first_token_ms"] is not None:
            attributes["gen_ai.response.time_to_first_chunk"] = line["first_token_ms"] / 1000
        if "parts" in line:
            attributes["vllm_worker.parts"] = json.dumps(line["parts"])
        attributes |= {f"vllm_worker.fields.{k}": v for k, v in line.get("fields", {}).items()}
        span.set_attributes(
            {name: value for name, value in attributes.items() if value is not None}
        )
        _end(span, line["outcome"])
        self._open_jobs -= 1
        if not self._open_jobs:  # FlashBoot may pause an idle worker for good
            self._is_due.set()

    def add_start(
        self, seconds: float, phases: Mapping[str, float], model: str | None, outcome: str
    ) -> None:
        at = _nanoseconds_ago(seconds)
        span = self._tracer.start_span("start", Context(), start_time=at)
        span.set_attributes({"vllm_worker.outcome": str(outcome)})
        span.set_attributes({"gen_ai.request.model": model} if model else {})
        for name, taken in phases.items():
            phase = self._tracer.start_span(name, trace.set_span_in_context(span), start_time=at)
            at += round(taken * 1e9)
            phase.end(at)
        _end(span, outcome)
        self._is_due.set()

    def send_now(self, wait_seconds: float) -> None:
        sending = threading.Thread(target=self._send, daemon=True)
        sending.start()
        sending.join(wait_seconds)

    def _send_when_due(self) -> None:
        while self._is_due.wait():
            self._is_due.clear()
            self._send()

    def _send(self) -> None:
        self._provider.force_flush()
        others = trace.get_tracer_provider()  # vLLM's, or the handler's
        if isinstance(others, TracerProvider):
            others.force_flush()


def _exporter(url: str, protocol: str) -> SpanExporter:
    if protocol == GRPC:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(url)
    if protocol == HTTP:
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter(url)
    raise ValueError(f"the protocol must be {GRPC} or {HTTP}")


def _end(span: trace.Span, outcome: str) -> None:
    if outcome not in ("completed", "cancelled"):
        span.set_attribute("error.type", str(outcome))
        span.set_status(trace.StatusCode.ERROR)
    span.end()


def _nanoseconds_ago(seconds: float) -> int:
    return time.time_ns() - round(seconds * 1e9)
