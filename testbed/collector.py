"""An OpenTelemetry collector on loopback, which keeps the spans that it is sent."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages

from testbed.harness import wait_for


class Collector:
    def __init__(self, protocol="http/protobuf", seconds_to_answer=0.0):
        self.spans, self._protocol, self._seconds = [], protocol, seconds_to_answer

    def Export(self, request, _=None):
        for resource in request.resource_spans:
            spans = (span for scope in resource.scope_spans for span in scope.spans)
            self.spans += map(_plain, spans)
        time.sleep(self._seconds)
        return messages.ExportTraceServiceResponse()

    def wait_span(self, condition, timeout=30):
        return wait_for(lambda: next(filter(condition, self.spans), None), timeout, "a span")

    def __enter__(self):
        port = self._serve_grpc() if self._protocol == "grpc" else self._serve_http()
        self.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": self._protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "3600000",  # so that only the worker's own flush sends
        }
        return self

    def __exit__(self, *_):
        self._stop()

    def _serve_grpc(self):
        import grpc
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

        server = grpc.server(ThreadPoolExecutor(2))
        services.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stop = lambda: server.stop(0).wait()
        return port

    def _serve_http(self):
        collector = self

        class Receiver(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path == "/v1/traces":
                    collector.Export(messages.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._stop = server.shutdown
        return server.server_port


def _plain(span):
    values = {each.key: each.value for each in span.attributes}
    return SimpleNamespace(
        name=span.name,
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        attributes={key: getattr(v, v.WhichOneof("value")) for key, v in values.items()},
    )
