"""The request bodies that create an endpoint, or bring an existing one in line with its spec."""

import json
from collections.abc import Iterator, Mapping

import msgspec

from vllm_worker.client.endpoint_spec import EndpointSpec, invalid_option
from vllm_worker.client.rest import Endpoint, GpuSettings
from vllm_worker.client.variables import shown
from vllm_worker.vllm_facts.images import numbers_of

_DEFAULT_WORKERS = {"min": 0, "max": 3, "idleTimeout": 10}
_JOB_TIMEOUT_MS = 600_000
# An update leaves these as the owner has set them in the console.
_ONLY_AT_CREATION = ("name", "type", "scaling", "timeout")


def to_create(spec: EndpointSpec) -> Endpoint:
    body: Endpoint = {
        "name": spec.name,
        "type": "QUEUE",
        "image": spec.image,
        "gpu": {"pools": spec.pools, "count": spec.gpu_count, "minCudaVersion": spec.cuda},
        "disk": spec.disk_gb,
        "flashboot": "FLASHBOOT",
        "workers": _workers(_DEFAULT_WORKERS, spec),
        "scaling": {"type": "QUEUE_DELAY", "queueDelay": 4},
        "timeout": _JOB_TIMEOUT_MS,
        "env": spec.env,
    }
    if spec.balances_load:
        body["type"] = "LOAD_BALANCER"
        body["args"] = "vllm-worker http"
        body["ports"] = [f"{spec.env['PORT']}/http"]
        body["scaling"] = {"type": "REQUEST_COUNT", "requestCount": spec.concurrency}
    if spec.volume:
        body["networkVolumes"] = [spec.volume]
    if spec.registry:
        body["registry"] = spec.registry
    return body


def to_update(spec: EndpointSpec, existing: Endpoint) -> Endpoint:
    """The fields that differ. What the owner set in the console stays unless a flag names it."""
    wanted = to_create(spec)
    if existing.get("type", wanted["type"]) != wanted["type"]:
        message = f"{spec.name} is of the type {existing['type']}, which RunPod cannot change."
        raise invalid_option(message, "Use another --name, or leave --load-balancer out.")
    if existing.get("flashboot", "OFF") != "OFF":
        del wanted["flashboot"]
    wanted["workers"] = _workers(existing.get("workers") or {}, spec)

    old_gpu = existing.get("gpu") or {}
    gpu = _cuda_change(spec, old_gpu)
    gpu.update({"pools": spec.pools, "count": spec.gpu_count})
    wanted["gpu"] = gpu
    if all(old_gpu.get(key) == value for key, value in gpu.items()):
        del wanted["gpu"]

    changed = {
        name: value
        for name, value in wanted.items()
        if name not in _ONLY_AT_CREATION and value != existing.get(name)
    }
    return msgspec.convert(changed, Endpoint)


def _cuda_change(spec: EndpointSpec, old: GpuSettings) -> GpuSettings:
    """Shuts out the hosts that are too old for the image, and keeps a stricter limit."""
    needed = numbers_of(spec.cuda)
    allowed = old.get("allowedCudaVersions") or []
    minimum = old.get("minCudaVersion")
    if not spec.replaces_cuda:
        new_enough = [version for version in allowed if numbers_of(version) >= needed]
        if new_enough:
            return {} if new_enough == allowed else {"allowedCudaVersions": new_enough}
        if not allowed and minimum and numbers_of(minimum) >= needed:
            return {}
    if allowed:  # RunPod does not take a list and a minimum together
        return {"minCudaVersion": spec.cuda, "allowedCudaVersions": []}
    return {"minCudaVersion": spec.cuda}


def _workers(base: Mapping[str, int | None], spec: EndpointSpec) -> dict[str, int | None]:
    workers = {**base, **spec.workers}
    least, most = workers.get("min"), workers.get("max")
    if least is not None and most is not None and least > most:
        message = f"The least number of workers, {least}, is above the most, {most}."
        raise invalid_option(message, "Raise --max-workers.")
    return workers


def differences(change: Endpoint, existing: Endpoint) -> Iterator[str]:
    """One line for each value that `change` alters, with secrets masked."""
    for name, new in change.items():
        old = existing.get(name)
        if not isinstance(new, dict):
            yield f"{name}: {_text(old)} -> {_text(new)}"
            continue
        old = old if isinstance(old, dict) else {}
        # RunPod replaces `env` whole, so a variable that the change lacks is removed.
        for key in sorted(new.keys() | old.keys() if name == "env" else new):
            if old.get(key) != new.get(key):
                variable = key if name == "env" else None
                before, after = _text(old.get(key), variable), _text(new.get(key), variable)
                yield f"{name}.{key}: {before} -> {after}"


def _text(value: object, variable: str | None = None) -> str:
    if value is None:
        return "(unset)"
    text = value if isinstance(value, str) else json.dumps(value)
    return shown(variable, text) if variable else text
