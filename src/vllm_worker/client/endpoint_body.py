"""The body that creates an endpoint, and the one that brings an existing endpoint in line."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm_worker.client.rest import Json, NoAnswer, Rest
from vllm_worker.client.variables import shown
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError

CUDA = "13.0"  # that of the image's vLLM
_WORKERS = {"min": 0, "max": 3, "idleTimeout": 10}
_JOB_TIMEOUT_MS = 600_000
_LOOKS_AFTER_A_LOST_REPLY = (0.5, 1, 2, 4, 8)


@dataclass(frozen=True, kw_only=True)
class EndpointSpec:
    """None leaves a value at its default, or as the endpoint has it."""

    name: str
    image: str
    pools: list[str]
    count: int
    disk: int
    env: dict[str, str]
    balances_load: bool
    concurrency: int
    workers: dict[str, int]
    volume: str | None
    registry: str | None
    cuda: str | None


def find(rest: Rest, name: str) -> Json | None:
    matches = [endpoint for endpoint in rest.endpoints() if endpoint.get("name") == name]
    if len(matches) > 1:
        ids = ", ".join(endpoint["id"] for endpoint in matches)
        raise invalid_option(f"Several endpoints are named {name}: {ids}.", "Rename all but one.")
    return matches[0] if matches else None


def invalid_option(message: str, hint: str) -> WorkerError:
    return WorkerError(Code.INVALID_SETTINGS, message, hint, Blame.DEPLOYMENT)


def to_create(wishes: EndpointSpec) -> Json:
    body: Json = {
        "name": wishes.name,
        "type": "QUEUE",
        "image": wishes.image,
        "gpu": {
            "pools": wishes.pools,
            "count": wishes.count,
            "minCudaVersion": wishes.cuda or CUDA,
        },
        "disk": wishes.disk,
        "flashboot": "FLASHBOOT",
        "workers": _workers(_WORKERS, wishes),
        "scaling": {"type": "QUEUE_DELAY", "queueDelay": 4},
        "timeout": _JOB_TIMEOUT_MS,
        "env": wishes.env,
    }
    if wishes.balances_load:
        body |= {"type": "LOAD_BALANCER", "args": "vllm-worker http"}
        body["ports"] = [f"{wishes.env['PORT']}/http"]
        body["scaling"] = {"type": "REQUEST_COUNT", "requestCount": wishes.concurrency}
    extras = {"networkVolumes": wishes.volume and [wishes.volume], "registry": wishes.registry}
    return body | {name: value for name, value in extras.items() if value}


def to_update(wishes: EndpointSpec, existing: Json) -> Json:
    """Only what differs. What the owner tuned in the console and no flag names stays."""
    wanted = to_create(wishes)
    if existing.get("type", wanted["type"]) != wanted["type"]:
        message = f"{wishes.name} is of the type {existing['type']}, which RunPod cannot change."
        raise invalid_option(message, "Use another --name, or leave --load-balancer out.")
    for name in ("name", "type", "scaling", "timeout"):
        del wanted[name]
    if existing.get("flashboot", "OFF") != "OFF":
        del wanted["flashboot"]
    gpu = existing.get("gpu") or {}
    if not wishes.cuda and (gpu.get("minCudaVersion") or gpu.get("allowedCudaVersions")):
        del wanted["gpu"]["minCudaVersion"]
    elif gpu.get("allowedCudaVersions"):  # the two exclude each other
        wanted["gpu"]["allowedCudaVersions"] = []
    wanted["workers"] = _workers(existing.get("workers") or {}, wishes)

    def differs(name: str) -> bool:
        if name == "gpu":
            return any(gpu.get(key) != value for key, value in wanted[name].items())
        return bool(wanted[name] != existing.get(name))

    return {name: value for name, value in wanted.items() if differs(name)}


def _workers(base: dict[str, int], wishes: EndpointSpec) -> dict[str, int]:
    workers = base | wishes.workers
    if workers.get("min", 0) > workers.get("max", workers.get("min", 0)):
        message = (
            f"The least number of workers, {workers['min']}, is above the most, {workers['max']}."
        )
        raise invalid_option(message, "Raise --max-workers.")
    return workers


def differences(change: Json, existing: Json) -> Iterator[str]:
    for name, new in change.items():
        old = existing.get(name)
        if not isinstance(new, dict):
            yield f"{name}: {_text(old)} -> {_text(new)}"
            continue
        old = old or {}
        for key in sorted(new.keys() | old.keys() if name == "env" else new):
            if old.get(key) != new.get(key):
                variable = key if name == "env" else None
                before, after = _text(old.get(key), variable), _text(new.get(key), variable)
                yield f"{name}.{key}: {before} -> {after}"


def _text(value: Any, variable: str | None = None) -> str:
    if value is None:
        return "(unset)"
    text = value if isinstance(value, str) else json.dumps(value)
    return shown(variable, text) if variable else text


def create_once(rest: Rest, body: Json) -> Json:
    """After a lost reply it looks for the endpoint: a second request could make a second one."""
    try:
        return rest.create(body)
    except NoAnswer as error:
        for pause in _LOOKS_AFTER_A_LOST_REPLY:
            time.sleep(pause)
            if made := find(rest, body["name"]):
                return made
        hint = "Run this again in a minute. It will create the endpoint only if there is none."
        raise error.copy(hint=hint) from None
