"""Translates between an endpoint's spec and RunPod's API, and says what differs between two."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from vllm_worker.client.endpoint_spec import EndpointSpec, Gpu, Scaling, Workers
from vllm_worker.client.rest import Endpoint
from vllm_worker.client.variables import shown

HTTP_COMMAND = "vllm-worker http"
_FLASHBOOT: dict[object, str] = {False: "OFF", True: "FLASHBOOT", "priority": "PRIORITY_FLASHBOOT"}
_NOT_ON_RUNPOD = {"format", "vllm", "secrets"}


def spec_of(endpoint: Endpoint) -> EndpointSpec:
    """It is not validated: whatever RunPod has must be shown as it is."""
    gpu, workers = endpoint.get("gpu") or {}, endpoint.get("workers") or {}
    scaling, timeout = endpoint.get("scaling") or {}, endpoint.get("timeout")
    env = dict(endpoint.get("env") or {})
    flashboot: dict[str, Any] = {word: value for value, word in _FLASHBOOT.items()}
    return EndpointSpec.model_construct(
        name=endpoint["name"],
        model=env.pop("MODEL_NAME", None),
        image=endpoint.get("image"),
        registry=endpoint.get("registry") or None,
        command=endpoint.get("args") or None,
        load_balancer=endpoint.get("type") == "LOAD_BALANCER",
        gpu=Gpu.model_construct(
            pools=gpu.get("pools") or [],
            count=gpu.get("count"),
            exclude=gpu.get("excludedTypes") or [],
            min_cuda=gpu.get("minCudaVersion") or None,
            cuda_versions=gpu.get("allowedCudaVersions") or [],
        ),
        workers=Workers.model_construct(
            min=workers.get("min"), max=workers.get("max"), idle_timeout=workers.get("idleTimeout")
        ),
        scaling=Scaling.model_construct(
            queue_delay=scaling.get("queueDelay"), request_count=scaling.get("requestCount")
        ),
        job_timeout=timeout / 1000 if timeout else None,
        flashboot=flashboot.get(endpoint.get("flashboot", "OFF"), True),
        volume=endpoint.get("networkVolumes") or [],
        data_centers=endpoint.get("dataCenterIds") or [],
        disk=endpoint.get("disk"),
        env=env,
    )


def _whole_body(spec: EndpointSpec) -> dict[str, Any]:
    """An empty value here clears the field."""
    workers = {
        "min": spec.workers.min,
        "max": spec.workers.max,
        "idleTimeout": spec.workers.idle_timeout,
    }
    scaling: dict[str, object] = {"type": "QUEUE_DELAY", "queueDelay": spec.scaling.queue_delay}
    if spec.scaling.request_count:
        scaling = {"type": "REQUEST_COUNT", "requestCount": spec.scaling.request_count}
    body = {
        "name": spec.name,
        "type": "LOAD_BALANCER" if spec.load_balancer else "QUEUE",
        "image": spec.image,
        "registry": spec.registry,
        "args": spec.command or "",
        "gpu": {
            "pools": spec.gpu.pools,
            "excludedTypes": spec.gpu.exclude,
            "count": spec.gpu.count,
            "minCudaVersion": spec.gpu.min_cuda or "",
            "allowedCudaVersions": spec.gpu.cuda_versions,
        },
        "disk": spec.disk,
        "flashboot": _FLASHBOOT[spec.flashboot],
        "workers": {key: value for key, value in workers.items() if value is not None},
        "scaling": scaling,
        "timeout": spec.job_timeout and round(spec.job_timeout * 1000),
        "networkVolumes": spec.volume,
        "dataCenterIds": spec.data_centers,
        "env": dict(
            sorted((spec.env | ({"MODEL_NAME": spec.model} if spec.model else {})).items())
        ),
    }
    if spec.load_balancer:
        ports = (
            spec.env.get(name) or spec.env.get("PORT", "80") for name in ("PORT", "PORT_HEALTH")
        )
        body["ports"] = [f"{port}/http" for port in dict.fromkeys(ports)]
    return body


def to_create(spec: EndpointSpec) -> Endpoint:
    body = _whole_body(spec)
    body["gpu"] = {key: value for key, value in body["gpu"].items() if value}
    return msgspec.convert({key: value for key, value in body.items() if value}, Endpoint)


def to_update(spec: EndpointSpec, current: EndpointSpec) -> Endpoint:
    """The fields that differ. Each is sent whole, as RunPod replaces some of them whole."""
    old = _whole_body(current)
    changed = {key: value for key, value in _whole_body(spec).items() if value != old.get(key)}
    return msgspec.convert(changed, Endpoint)


def differences(spec: EndpointSpec, current: EndpointSpec | None) -> list[dict[str, str | None]]:
    """Each value that changes, by its key in the file, with secrets masked."""
    old, new = dict(_values(current) if current else ()), dict(_values(spec))

    def text(key: str, value: object) -> str | None:
        written = value if value is None or isinstance(value, str) else json.dumps(value)
        if written is None or not (key.startswith("env.") or key == "model"):
            return written
        name = "MODEL_NAME" if key == "model" else key.removeprefix("env.")
        return shown(name, written, is_secret=name in spec.secrets)

    return [
        {"key": key, "old": text(key, old.get(key)), "new": text(key, new.get(key))}
        for key in new | old
        if old.get(key) != new.get(key)
    ]


def _values(spec: EndpointSpec) -> Iterator[tuple[str, object]]:
    for key, value in spec.model_dump(exclude=_NOT_ON_RUNPOD).items():
        parts = value if isinstance(value, Mapping) else {"": value}
        for name, part in parts.items():
            if part not in (None, []):
                is_whole = isinstance(part, float) and part.is_integer()
                yield f"{key}.{name}".rstrip("."), int(part) if is_whole else part
