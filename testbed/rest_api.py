"""A loopback stand-in for RunPod's REST API, which checks each body against a schema.

The schema below states the API's rules for the fields that `deploy` uses. To check against RunPod's
own, set RUNPOD_OPENAPI to api-reference-v2/openapi.json of the repository runpod/docs.
"""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from jsonschema import Draft202012Validator

KEY = "rpa_a-key-for-tests"


def _object(required=(), **properties):
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"required": list(required), "properties": properties}


_TEXT, _TEXTS = {"type": "string"}, {"type": "array", "items": {"type": "string"}}
_COUNT, _POSITIVE = ({"type": "integer", "minimum": least} for least in (0, 1))
_BY_COUNT = _object(
    ["type", "requestCount"], type={"const": "REQUEST_COUNT"}, requestCount=_POSITIVE
)
_BY_DELAY = _object(
    ["type", "queueDelay"], type={"const": "QUEUE_DELAY"}, queueDelay={"minimum": 0.5}
)
_CHANGEABLE = {
    **dict.fromkeys(("name", "image", "args"), _TEXT),
    "registry": {"type": ["string", "null"]},
    **dict.fromkeys(("ports", "networkVolumes", "dataCenterIds"), _TEXTS),
    **dict.fromkeys(("disk", "timeout"), _POSITIVE),
    "env": {"type": "object", "additionalProperties": _TEXT},
    "flashboot": {"enum": ["OFF", "FLASHBOOT", "PRIORITY_FLASHBOOT"]},
    "gpu": _object(
        pools=_TEXTS | {"minItems": 1},
        excludedTypes=_TEXTS,
        count=_POSITIVE,
        minCudaVersion=_TEXT,
        allowedCudaVersions=_TEXTS,
    ),
    "scaling": {"oneOf": [_BY_COUNT, _BY_DELAY]},
    "workers": _object(min=_COUNT, max=_COUNT, idleTimeout=_POSITIVE | {"maximum": 3600}),
}
_SCHEMAS = {
    "CreateEndpointRequest": _object(
        ["name", "type", "scaling", "image", "gpu"],
        type={"enum": ["QUEUE", "LOAD_BALANCER"]},
        **_CHANGEABLE,
    )
    | {
        "if": {"properties": {"type": {"const": "LOAD_BALANCER"}}},
        "then": {"properties": {"scaling": _BY_COUNT}},
    },
    "UpdateEndpointRequest": _object(**_CHANGEABLE),
}


def _faults(name, body):
    schema = _SCHEMAS[name]
    if official := os.environ.get("RUNPOD_OPENAPI"):
        schema = json.loads(Path(official).read_bytes()) | {"$ref": f"#/components/schemas/{name}"}
    return [error.message for error in Draft202012Validator(schema).iter_errors(body)]


class RestApi(ThreadingHTTPServer):
    """`faults` has what the next writes get: a status, or "lost": no reply, though it worked."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.url = f"http://127.0.0.1:{self.server_port}/v2"
        self.endpoints, self.writes, self.faults, self.gpus = [], [], [], []
        self.volumes = {"vol1": "EU-RO-1"}
        self.workers, self.log = [], []  # of any endpoint
        self.queue_url = None  # where a new endpoint says that it takes jobs
        self.has_endless_pages = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Request(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, status, body):
        if status >= 400:
            body = {"title": "Refused", "status": status, "detail": "it is refused", "errors": body}
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        api, address = self.server, urlsplit(self.path)
        if self.headers["Authorization"] != f"Bearer {KEY}":
            return self._reply(401, [])
        if address.path == "/v2/catalog/gpus":
            return self._reply(200, {"gpus": api.gpus})
        if address.path.startswith("/v2/network-volumes/"):
            place = api.volumes.get(address.path.rpartition("/")[2])
            return self._reply(200, {"dataCenter": place}) if place else self._reply(404, [])
        if address.path.endswith("/workers"):
            return self._reply(200, {"workers": api.workers})
        if address.path.endswith("/logs"):
            self.send_response(200)
            self.end_headers()
            events = (f"data: {json.dumps({'line': line})}\n\n" for line in api.log)
            return self.wfile.write("".join(events).encode())
        at = int(parse_qs(address.query).get("cursor", ["0"])[0])
        paging = {
            "hasNextPage": api.has_endless_pages or at + 2 < len(api.endpoints),
            "nextCursor": str(at + 2),
        }
        return self._reply(200, {"endpoints": api.endpoints[at : at + 2], "pagination": paging})

    def do_POST(self):
        api, creates = self.server, self.command == "POST"
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api.writes.append((self.command, body))
        if isinstance(fault := api.faults.pop(0) if api.faults else None, int):
            return self._reply(fault, [f"in {json.dumps(body)}"])
        if faults := _faults("CreateEndpointRequest" if creates else "UpdateEndpointRequest", body):
            return self._reply(422, faults)
        if creates:
            api.endpoints.append(endpoint := {"id": f"ep{len(api.endpoints)}", "gpu": {}})
            endpoint["requestUrls"] = {"run": api.queue_url and f"{api.queue_url}/run"}
        else:
            [endpoint] = [e for e in api.endpoints if self.path == f"/v2/serverless/{e['id']}"]
        if "pools" in body.get("gpu", {}):
            endpoint["gpu"].pop("excludedTypes", None)
        endpoint |= body | {"gpu": endpoint["gpu"] | body.get("gpu", {})}
        return None if fault == "lost" else self._reply(201 if creates else 200, endpoint)

    do_PATCH = do_POST

    def do_DELETE(self):
        api = self.server
        api.writes.append((self.command, self.path))
        api.endpoints[:] = [e for e in api.endpoints if self.path != f"/v2/serverless/{e['id']}"]
        self.send_response(204)
        self.end_headers()
