"""Checks a spec against its model, and fills in what its owner has left to `deploy`."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from vllm_worker.client import first_start
from vllm_worker.client.endpoint_body import HTTP_COMMAND
from vllm_worker.client.endpoint_spec import EndpointSpec, invalid_option
from vllm_worker.client.gpu_selection import Site, choose_gpus
from vllm_worker.client.hub_access import give_access
from vllm_worker.client.image_contents import ImageContents, image_contents
from vllm_worker.client.model_profile import ModelProfile, profile_model, warnings_for
from vllm_worker.client.variables import check_names, for_checking_here
from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.settings import load_settings
from vllm_worker.store import Folder
from vllm_worker.store.survey import read_config
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName
from vllm_worker.vllm_facts.images import numbers_of

ModelUse = Literal["chat", "text", "other"]

_VOLUMES = ("/runpod-volume/", "/workspace/")
_MAX_WORKERS, _IDLE_SECONDS, _QUEUE_DELAY, _JOB_SECONDS = 3, 10, 4, 600


@dataclass(frozen=True)
class DeployRequest:
    """What the owner asks for. `named` has the keys that came from the file or from a flag."""

    spec: EndpointSpec
    named: frozenset[str]
    is_whole: bool  # it comes from a file, so nothing of the endpoint as it is now counts


@dataclass(frozen=True)
class Deployment:
    spec: EndpointSpec
    use: ModelUse
    notes: list[str]  # what the owner should read before agreeing


def prepare_deployment(
    request: DeployRequest, current: EndpointSpec | None, environ: Mapping[str, str], site: Site
) -> Deployment:
    """`current` is the endpoint of that name as it is now. `environ` gives access to the model."""
    spec = request.spec.model_copy(deep=True)
    if current and current.load_balancer != spec.load_balancer:
        kind = "a load balancer" if current.load_balancer else "a queue"
        message = f"{spec.name} has {kind}, which RunPod cannot change."
        raise invalid_option(message, "Use another name, or delete the endpoint first.")
    _take_secrets(spec, current, environ)
    notes: list[str] = []
    use: ModelUse = "chat"
    # A change of the workers' number must work even where the model cannot be reached.
    if request.is_whole or any(not key.startswith(("name", "workers.")) for key in request.named):
        use = _fit_to_model(spec, request, current, environ, site, notes)
    if request.is_whole or current is None:
        _fill_defaults(spec)
    _check_scaling(spec)
    if spec.workers.max == 0:
        notes.append(
            "warning: the most workers is 0, so no job will run. RunPod sets that after seven "
            "idle days. Raise --max-workers, or workers.max in the file."
        )
    return Deployment(spec, use, notes)


def _take_secrets(
    spec: EndpointSpec, current: EndpointSpec | None, environ: Mapping[str, str]
) -> None:
    """A secret that this shell lacks keeps the value that it has on the endpoint."""
    for name in spec.secrets:
        if name in spec.env:
            raise invalid_option(f"{name} is in both env and secrets.", "Keep it in one.")
        value = environ.get(name) or (current.env.get(name) if current else None)
        if not value:
            message = f"The secret {name} is set neither in this shell nor on the endpoint."
            raise invalid_option(message, f"Run `export {name}=...`, or take it off `secrets`.")
        spec.env[name] = value


def _fit_to_model(
    spec: EndpointSpec,
    request: DeployRequest,
    current: EndpointSpec | None,
    environ: Mapping[str, str],
    site: Site,
    notes: list[str],
) -> ModelUse:
    if not (spec.model and spec.image):
        message = f"{spec.name} needs a model and an image."
        raise invalid_option(message, "Give them as in `deploy MODEL --image IMAGE --name NAME`.")
    image = image_contents(spec.vllm, spec.image)
    check_names(spec.env, current.env if current else {}, image.facts)
    local = for_checking_here(spec.env | {"MODEL_NAME": spec.model}, environ, image.facts)
    settings = load_settings(local, image.facts)
    if current is None or request.is_whole or request.named & {"image", "vllm", "gpu.min_cuda"}:
        notes += _fit_to_image(spec, request, current, image)
    if spec.model.startswith(_VOLUMES) and not spec.volume:
        raise invalid_option(f"{spec.model} is on a volume.", "Attach that with --volume ID.")

    use: ModelUse
    if spec.model.startswith("/") and not os.path.exists(spec.model) and spec.gpu.pools:
        spec.gpu.count, files_bytes, use = spec.gpu.count or 1, 0, "chat"
        notes.append(f"{spec.model} is not on this machine, so it was neither checked nor planned.")
    else:
        model = _checked_model(local, image.facts)
        files_bytes, use = model.files_bytes, _use_of(model)
        notes += choose_gpus(spec, request.named, current, model, site, image.facts)
        notes += give_access(model, spec, may_add_token=not request.is_whole)
        notes += [*_folder_warnings(model, spec), *warnings_for(model)]

    if "disk" not in request.named:
        spec.disk = max(spec.disk or 0, first_start.disk_gb(0 if spec.volume else files_bytes))
    for name, seconds in first_start.timeout_variables(files_bytes).items():
        old = spec.env.get(name, "")
        if f"env.{name}" not in request.named and not (old.isdecimal() and int(old) > int(seconds)):
            spec.env[name] = seconds
    if spec.load_balancer:
        spec.command = spec.command or HTTP_COMMAND
        spec.env.setdefault("PORT", "80")
        spec.env.setdefault("PORT_HEALTH", spec.env["PORT"])
        spec.scaling.request_count = spec.scaling.request_count or settings.max_concurrency
    return use


def _fit_to_image(
    spec: EndpointSpec, request: DeployRequest, current: EndpointSpec | None, image: ImageContents
) -> Iterator[str]:
    needs = f"vLLM {image.release}, whose official image needs CUDA {image.cuda} or later"
    if image.is_assumed:
        yield f"The image is taken to hold {needs}. If it holds another release, pass --vllm."
    else:
        yield f"The image holds {needs}."
    yield from (f"warning: {warning}" for warning in image.warnings())

    is_another_image = current and _repository(current.image) != _repository(spec.image)
    is_ours = (spec.command or "vllm-worker").startswith("vllm-worker")
    if is_another_image and not (is_ours or "command" in request.named):
        spec.command = None
        yield "The start command belonged to the old image, so it is removed."

    gpu = spec.gpu
    if gpu.min_cuda and gpu.cuda_versions and request.is_whole:
        raise invalid_option("gpu has both min_cuda and cuda_versions.", "RunPod takes only one.")
    versions = [gpu.min_cuda] if gpu.min_cuda else gpu.cuda_versions
    new_enough = [each for each in versions if numbers_of(each) >= numbers_of(image.cuda)]
    if request.named & {"gpu.min_cuda", "gpu.cuda_versions"}:
        gpu.cuda_versions = [] if gpu.min_cuda else gpu.cuda_versions
        if new_enough != versions:
            yield f"warning: the image does not start on hosts with CUDA below {image.cuda}."
    elif not new_enough:
        gpu.min_cuda, gpu.cuda_versions = image.cuda, []
    elif not gpu.min_cuda:
        gpu.cuda_versions = new_enough


def _repository(image: str | None) -> str:
    folder, slash, name = (image or "").partition("@")[0].rpartition("/")
    return folder + slash + name.partition(":")[0]


def _fill_defaults(spec: EndpointSpec) -> None:
    workers, scaling = spec.workers, spec.scaling
    workers.min = workers.min or 0
    workers.max = _MAX_WORKERS if workers.max is None else workers.max
    if not scaling.request_count:
        scaling.queue_delay = scaling.queue_delay or _QUEUE_DELAY
    if spec.load_balancer or not scaling.request_count:
        workers.idle_timeout = workers.idle_timeout or _IDLE_SECONDS
    spec.job_timeout = spec.job_timeout or _JOB_SECONDS


def _check_scaling(spec: EndpointSpec) -> None:
    workers, scaling = spec.workers, spec.scaling
    if workers.max is not None and (workers.min or 0) > workers.max:
        message = f"The least number of workers, {workers.min}, is above the most, {workers.max}."
        raise invalid_option(message, "Raise --max-workers, or workers.max in the file.")
    if scaling.queue_delay and scaling.request_count:
        message = "An endpoint scales by queue_delay or by request_count, and not by both."
        raise invalid_option(message, "Remove one. A load balancer always has request_count.")
    if scaling.request_count and workers.idle_timeout and not spec.load_balancer:
        message = "RunPod takes no idle timeout for a queue that scales by request_count."
        raise invalid_option(message, "Remove one of the two.")


def _checked_model(variables: Mapping[str, str], facts: Facts) -> ModelProfile:
    try:
        model = profile_model(variables, facts)
    except WorkerError as error:
        if error.code != Code.MODEL_PATH_NOT_FOUND:
            raise
        hint = f"{error.hint} If only workers can see it, name their GPUs with --pool and --gpus."
        raise error.copy(hint=hint) from None
    if model.faults:
        raise model.faults[0]
    return model


def _folder_warnings(model: ModelProfile, spec: EndpointSpec) -> Iterator[str]:
    for reference in dict.fromkeys(inventory.reference for inventory in model.inventories.values()):
        if isinstance(reference, Folder) and not (
            spec.volume and str(reference.path).startswith(_VOLUMES)
        ):
            yield f"warning: {reference} is a folder of this machine. The image must hold it too."


def _use_of(model: ModelProfile) -> ModelUse:
    inventory = model.inventories.get("tokenizer") or model.inventories["model"]
    architecture = str(model.config.get("architectures"))
    if "whisper" in architecture.lower() or not any(
        word in architecture for word in ("CausalLM", "LMHead", "ConditionalGeneration")
    ):
        return "other"
    names = {*inventory.files.names, *(inventory.files.sizes or ())}
    has_template = names & {"chat_template.jinja", "chat_template.json"}
    in_config = read_config(inventory, "tokenizer_config.json").get("chat_template")
    in_flags = FlagName.CHAT_TEMPLATE in model.settings.flags
    return "chat" if has_template or in_config or in_flags else "text"
