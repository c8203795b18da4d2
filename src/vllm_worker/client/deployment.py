"""Turns `deploy`'s flags and the checks of the model into the spec of an endpoint."""

import argparse
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from vllm_worker.client import first_start
from vllm_worker.client.endpoint_spec import EndpointSpec, invalid_option
from vllm_worker.client.gpu_choices import choices_for, nothing_fits
from vllm_worker.client.hub_access import repos_that_need_a_token
from vllm_worker.client.image_contents import ImageContents, image_contents
from vllm_worker.client.model_profile import ModelProfile, profile_model, warnings_for
from vllm_worker.client.pools import Prices
from vllm_worker.client.rest import Endpoint
from vllm_worker.client.variables import for_checking_here, workers_variables
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.settings import load_settings
from vllm_worker.store import Bucket, Folder
from vllm_worker.store.survey import read_config
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName
from vllm_worker.vllm_facts.images import numbers_of

ModelUse = Literal["chat", "text", "other"]

_VOLUMES = ("/runpod-volume/", "/workspace/")
_MOST_FOR_SECOND_POOL = 1.75  # times the first pool's price


@dataclass(frozen=True)
class Deployment:
    spec: EndpointSpec
    use: ModelUse
    notes: list[str]  # what the owner should read before agreeing


def prepare_deployment(
    options: argparse.Namespace, environ: Mapping[str, str], existing: Endpoint, prices: Prices
) -> Deployment:
    """`existing` is the endpoint of that name, and is empty if there is none yet."""
    image = image_contents(options.vllm, options.image)
    env = _endpoint_variables(options, environ, existing, image.facts)
    local = {name: value for name, value in environ.items() if name not in options.unset}
    local |= for_checking_here(env)
    settings = load_settings(local, image.facts)
    has_volume = bool(options.volume or existing.get("networkVolumes"))
    if options.model.startswith(_VOLUMES) and not has_volume:
        raise invalid_option(f"{options.model} is on a volume.", "Attach that with --volume ID.")

    use: ModelUse
    if options.model.startswith("/") and not os.path.exists(options.model) and options.pool:
        pools, gpu_count, files_bytes, use = options.pool, options.gpus or 1, 0, "chat"
        notes = [f"{options.model} is not on this machine, so it was neither checked nor planned."]
    else:
        model = _checked_model(local, image.facts)
        pools, gpu_count, context_note = _gpus_for(model, options, prices, image.facts)
        files_bytes, use = model.files_bytes, _use_of(model)
        notes = [context_note, *_give_access(model, env, has_volume), *warnings_for(model)]

    balances_load = options.load_balancer or existing.get("type") == "LOAD_BALANCER"
    if balances_load:
        env.setdefault("PORT", "80")
        env.setdefault("PORT_HEALTH", env["PORT"])
    workers = {
        "min": options.min_workers,
        "max": options.max_workers,
        "idleTimeout": options.idle_timeout,
    }
    needed_disk = first_start.disk_gb(0 if has_volume else files_bytes)
    spec = EndpointSpec(
        name=options.name,
        image=options.image,
        pools=pools,
        gpu_count=gpu_count,
        disk_gb=options.disk or max(needed_disk, existing.get("disk") or 0),
        env=dict(sorted((first_start.timeout_variables(files_bytes) | env).items())),
        balances_load=balances_load,
        concurrency=settings.max_concurrency,
        workers={name: value for name, value in workers.items() if value is not None},
        volume=options.volume,
        registry=options.registry,
        cuda=options.cuda or image.cuda,
        replaces_cuda=bool(options.cuda),
    )
    return Deployment(spec, use, [*_image_notes(image, options.cuda), *notes])


def _endpoint_variables(
    options: argparse.Namespace, environ: Mapping[str, str], existing: Endpoint, facts: Facts
) -> dict[str, str]:
    if environ.get("VLLM_CONFIG_FILE"):
        message = "VLLM_CONFIG_FILE names a file of this machine, which no worker can read."
        raise invalid_option(message, "Unset it, and give its settings as variables.")
    env = {**(existing.get("env") or {}), **workers_variables(environ, facts), **dict(options.env)}
    env = {name: value for name, value in env.items() if name not in options.unset}
    env["MODEL_NAME"] = options.model
    return env


def _image_notes(image: ImageContents, chosen_cuda: str | None) -> Iterator[str]:
    needs = f"vLLM {image.release}, whose official image needs CUDA {image.cuda} or later"
    if image.is_assumed:
        yield f"The image is taken to hold {needs}. If it holds another release, pass --vllm."
    else:
        yield f"The image holds {needs}."
    if chosen_cuda and numbers_of(chosen_cuda) < numbers_of(image.cuda):
        yield f"warning: --cuda {chosen_cuda} lets in hosts on which that image does not start."
    yield from (f"warning: {warning}" for warning in image.warnings())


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


def _gpus_for(
    model: ModelProfile, options: argparse.Namespace, prices: Prices, facts: Facts
) -> tuple[list[str], int, str]:
    """The pools, the number of GPUs for each worker, and a note on the context that they hold."""
    asked, known = options.pool or [], [pool.name for pool in prices.pools]
    for name in set(asked) - set(known):
        message = f"{name} is not a pool in {prices.source}."
        raise invalid_option(message, f"Use one of: {', '.join(known)}.")
    choices = choices_for(model, prices, facts, options.gpus)
    choices = [choice for choice in choices if choice.pool in (asked or known)]
    missing = set(asked) - {choice.pool for choice in choices}
    if missing:
        raise nothing_fits(model, " or ".join(sorted(missing)))
    if not choices:
        raise nothing_fits(model, f"any pool, with {options.gpus or 'up to 8'} GPUs")
    if asked:  # the fewest GPUs that are enough in every pool
        count = max(min(c.count for c in choices if c.pool == name) for name in asked)
        chosen = [c for c in choices_for(model, prices, facts, count) if c.pool in asked]
    else:
        # A second pool, for when the first has no free GPU.
        first = choices[0]
        chosen = [
            choice
            for choice in choices
            if choice.count == first.count
            and choice.max_context >= first.max_context
            and choice.usd_per_hour <= first.usd_per_hour * _MOST_FOR_SECOND_POOL
        ][:2]
    fits = f"A worker holds a context of about {min(c.max_context for c in chosen):,} tokens."
    return [choice.pool for choice in chosen], chosen[0].count, fits


def _give_access(model: ModelProfile, env: dict[str, str], has_volume: bool) -> Iterator[str]:
    """Adds the Hub's token to `env` if the model needs it, and warns of other missing access."""
    from huggingface_hub import get_token

    closed = "" if "HF_TOKEN" in env else " and ".join(repos_that_need_a_token(model))
    if "HF_TOKEN" in env:
        yield "The endpoint's variables hold HF_TOKEN."
    elif closed:
        own = model.settings.hf_token
        token = own.get_secret_value() if own else get_token()
        if not token:
            message = f"{closed} is gated or private, and there is no token to give the endpoint."
            raise WorkerError(Code.MODEL_GATED, message, "Set HF_TOKEN.", Blame.DEPLOYMENT)
        env["HF_TOKEN"] = token
        yield f"{closed} is gated or private, so your HF_TOKEN goes into the endpoint's variables."
    for reference in dict.fromkeys(inventory.reference for inventory in model.inventories.values()):
        if isinstance(reference, Bucket) and not any(n.startswith(("AWS_", "TOS_")) for n in env):
            yield f"warning: no keys for {reference} are sent. Name each with --env."
        elif isinstance(reference, Folder) and not (
            has_volume and str(reference.path).startswith(_VOLUMES)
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
