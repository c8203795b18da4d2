"""Turns `deploy`'s flags, the checks of the model and its plan into an endpoint's settings."""

import argparse
import os
from collections.abc import Iterator, Mapping

from vllm_worker.client import proposal
from vllm_worker.client.endpoint_body import EndpointSpec, invalid_option
from vllm_worker.client.hub_access import repos_that_need_a_token
from vllm_worker.client.model import Model, examine, warnings_for
from vllm_worker.client.pools import Prices
from vllm_worker.client.rest import Json
from vllm_worker.client.variables import for_checking_here, workers_variables
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.settings import load_settings
from vllm_worker.store import Bucket, Folder
from vllm_worker.store.survey import read_config
from vllm_worker.vllm_facts.facts import Facts, image_facts
from vllm_worker.vllm_facts.flag_names import FlagName

_VOLUMES = ("/runpod-volume/", "/workspace/")
_DEAREST_SECOND_POOL = 1.75  # times the first one's price


def wishes_for(
    options: argparse.Namespace, environ: Mapping[str, str], existing: Json | None, prices: Prices
) -> tuple[EndpointSpec, str, list[str]]:
    """Also what the model is for ("chat", "text" or "other"), and what its owner should know."""
    facts, had = image_facts(), existing or {}
    if environ.get("VLLM_CONFIG_FILE"):
        message = "VLLM_CONFIG_FILE names a file of this machine, which no worker can read."
        raise invalid_option(message, "Unset it, and give its settings as variables.")
    env = {**(had.get("env") or {}), **workers_variables(environ, facts), **dict(options.env)}
    env = {name: value for name, value in env.items() if name not in options.unset}
    env["MODEL_NAME"] = options.model
    here = {n: v for n, v in environ.items() if n not in options.unset} | for_checking_here(env)
    settings = load_settings(here, facts)
    has_volume = bool(options.volume or had.get("networkVolumes"))
    if options.model.startswith(_VOLUMES) and not has_volume:
        raise invalid_option(f"{options.model} is on a volume.", "Attach that with --volume ID.")

    if options.model.startswith("/") and not os.path.exists(options.model) and options.pool:
        pools, count, files_bytes, use = options.pool, options.gpus or 1, 0, "chat"
        notes = [f"{options.model} is not on this machine, so it was neither checked nor planned."]
    else:
        model = _examined(here, facts)
        if model.faults:
            raise model.faults[0]
        pools, count, fits = _gpus_for(model, options, prices, facts)
        files_bytes, use = model.files_bytes, _use_of(model)
        notes = [fits, *_give_access(model, env, has_volume), *warnings_for(model)]

    balances_load = options.load_balancer or had.get("type") == "LOAD_BALANCER"
    if balances_load:
        env.setdefault("PORT_HEALTH", env.setdefault("PORT", "80"))
    workers = {
        "min": options.min_workers,
        "max": options.max_workers,
        "idleTimeout": options.idle_timeout,
    }
    planned_disk = proposal.disk_gb(0 if has_volume else files_bytes)
    wishes = EndpointSpec(
        name=options.name,
        image=options.image,
        pools=pools,
        count=count,
        disk=options.disk or max(planned_disk, had.get("disk") or 0),
        env=dict(sorted((proposal.start_variables(files_bytes) | env).items())),
        balances_load=balances_load,
        concurrency=settings.max_concurrency,
        workers={name: value for name, value in workers.items() if value is not None},
        volume=options.volume,
        registry=options.registry,
        cuda=options.cuda,
    )
    return wishes, use, notes


def _examined(variables: Mapping[str, str], facts: Facts) -> Model:
    try:
        return examine(variables, facts)
    except WorkerError as error:
        if error.code != Code.MODEL_PATH_NOT_FOUND:
            raise
        hint = f"{error.hint} If only workers can see it, name their GPUs with --pool and --gpus."
        raise error.copy(hint=hint) from None


def _gpus_for(
    model: Model, options: argparse.Namespace, prices: Prices, facts: Facts
) -> tuple[list[str], int, str]:
    asked, known = options.pool or [], [pool.name for pool in prices.pools]
    for name in set(asked) - set(known):
        message = f"{name} is not a pool in {prices.source}."
        raise invalid_option(message, f"Use one of: {', '.join(known)}.")
    choices = proposal.choices_for(model, prices, facts, options.gpus)
    choices = [choice for choice in choices if choice.pool in (asked or known)]
    if missing := set(asked) - {choice.pool for choice in choices}:
        raise proposal.nothing_fits(model, " or ".join(sorted(missing)))
    if not choices:
        raise proposal.nothing_fits(model, f"any pool, with {options.gpus or 'up to 8'} GPUs")
    if asked:  # the fewest GPUs that do in every pool
        count = max(min(c.count for c in choices if c.pool == name) for name in asked)
        chosen = [c for c in proposal.choices_for(model, prices, facts, count) if c.pool in asked]
    else:
        # A second pool, for when the first has no free GPU.
        first = choices[0]
        chosen = [
            choice
            for choice in choices
            if choice.count == first.count
            and choice.max_context >= first.max_context
            and choice.usd_per_hour <= first.usd_per_hour * _DEAREST_SECOND_POOL
        ][:2]
    fits = f"A worker holds a context of about {min(c.max_context for c in chosen):,} tokens."
    return [choice.pool for choice in chosen], chosen[0].count, fits


def _give_access(model: Model, env: dict[str, str], has_volume: bool) -> Iterator[str]:
    """Adds the Hub's token to `env` if it is needed, and says what else may be."""
    from huggingface_hub import get_token

    if "HF_TOKEN" in env:
        yield "The endpoint's variables hold HF_TOKEN."
    elif closed := " and ".join(repos_that_need_a_token(model)):
        own = model.settings.hf_token
        if not (token := own.get_secret_value() if own else get_token()):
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


def _use_of(model: Model) -> str:
    inventory = model.inventories.get("tokenizer") or model.inventories["model"]
    architecture = str(model.config.get("architectures"))
    if "whisper" in architecture.lower() or not any(
        word in architecture for word in ("CausalLM", "LMHead", "ConditionalGeneration")
    ):
        return "other"
    names = {*inventory.files.names, *(inventory.files.sizes or ())}
    has_template = names & {"chat_template.jinja", "chat_template.json"}
    in_config = read_config(inventory, "tokenizer_config.json").get("chat_template")
    return (
        "chat"
        if has_template or in_config or FlagName.CHAT_TEMPLATE in model.settings.flags
        else "text"
    )
