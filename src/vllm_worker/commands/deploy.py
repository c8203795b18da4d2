"""`vllm-worker deploy`: creates or updates an endpoint, once its owner has seen the cost."""

import argparse
import contextlib
import json
import shlex
import sys
from collections.abc import Iterator, Mapping

from vllm_worker.client import endpoint_body
from vllm_worker.client.deployment import Deployment, prepare_deployment
from vllm_worker.client.endpoint_spec import EndpointSpec
from vllm_worker.client.gpu_selection import Site
from vllm_worker.client.image_contents import image_contents
from vllm_worker.client.pools import Prices, find_prices
from vllm_worker.client.rest import KEY_HINT, Endpoint, RestClient, api_key, url_of
from vllm_worker.client.variables import without_secrets, workers_variables
from vllm_worker.codes import Code
from vllm_worker.commands.confirmation import is_confirmed
from vllm_worker.commands.deploy_options import PENDING, given_spec, parse_options, request_for
from vllm_worker.errors import WorkerError
from vllm_worker.system import environment

_FORMAT_VERSION = 1
_HOURS_A_MONTH = 730
_SNIPPET = """
import os
import openai

client = openai.OpenAI(base_url={url}, api_key=os.environ["RUNPOD_API_KEY"])
model = client.models.list().data[0].id
"""
_SAMPLE_CALLS = {
    "chat": """messages = [{"role": "user", "content": "Hello"}]
reply = client.chat.completions.create(model=model, messages=messages, max_tokens=200)
print(reply.choices[0].message.content)""",
    "text": """print(client.completions.create(model=model, prompt="Hello").choices[0].text)""",
    "other": "print(model)",
}


def main(argv: list[str]) -> int:
    options = parse_options(argv)
    report: dict[str, object] = {"format_version": _FORMAT_VERSION, "id": None, "name": None}
    report |= {"outcome": "failed", "changes": [], "notes": [], "error": None}
    try:
        # With --json, what a person reads before agreeing goes to stderr.
        with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
            return _deploy(options, environment.read(), report)
    except WorkerError as error:
        report["error"] = error.to_owners_dict()
        raise
    finally:
        if options.json:
            print(json.dumps(report, indent=2))


def _deploy(
    options: argparse.Namespace, environ: Mapping[str, str], report: dict[str, object]
) -> int:
    given, key = given_spec(options), api_key(environ)
    rest = RestClient(key, environ) if key else None
    endpoint = rest.find(given.name, by_id=False) if rest else None
    report |= {"name": given.name, "id": endpoint["id"] if endpoint else None}
    current = endpoint_body.spec_of(endpoint) if endpoint else None
    request = request_for(options, given, current)
    site = _site_of(request.spec, rest, environ)
    deployment = prepare_deployment(request, current, environ, site)
    spec, notes = deployment.spec, [*deployment.notes, *_unsent(deployment.spec, environ)]
    changes = endpoint_body.differences(spec, current)
    report |= {"changes": changes, "notes": notes}
    if endpoint and not changes:
        report["outcome"] = "unchanged"
        print(f"{spec.name} is as asked already.", *notes, sep="\n")
    else:
        print(*_preview(changes, spec, endpoint), "", *notes, *_cost(spec, site.prices), sep="\n")
        if rest is None:
            raise WorkerError(Code.UNAUTHORIZED, "There is no key, so nothing was sent.", KEY_HINT)
        if options.dry_run or not is_confirmed(options.yes):
            report["outcome"] = "pending"
            return PENDING if options.dry_run else 1
        outcome = "updated" if endpoint else "created"
        endpoint = _send(rest, spec, endpoint)
        report |= {"outcome": outcome, "id": endpoint["id"]}
    print(f"\nEndpoint id: {endpoint['id']}", *_next_steps(endpoint, deployment), sep="\n")
    return 0


def _site_of(spec: EndpointSpec, rest: RestClient | None, environ: Mapping[str, str]) -> Site:
    of_volumes = [rest.data_center_of(volume) for volume in spec.volume] if rest else []
    return Site(find_prices(environ), [*filter(None, of_volumes)] or spec.data_centers)


def _unsent(spec: EndpointSpec, environ: Mapping[str, str]) -> Iterator[str]:
    in_shell = workers_variables(environ, image_contents(spec.vllm, spec.image or "").facts)
    sent = spec.env | {"MODEL_NAME": spec.model}
    names = [name for name, value in in_shell.items() if sent.get(name) != value]
    if names:
        yield f"Not sent from this shell: {', '.join(names)}. Name a variable to send it."


def _send(rest: RestClient, spec: EndpointSpec, existing: Endpoint | None) -> Endpoint:
    try:
        if existing is None:
            return rest.create(endpoint_body.to_create(spec))
        change = endpoint_body.to_update(spec, endpoint_body.spec_of(existing))
        return existing | rest.update(existing["id"], change)
    except WorkerError as error:
        raise error.copy(message=without_secrets(error.message, spec.env)) from None


def _preview(
    changes: list[dict[str, str | None]], spec: EndpointSpec, existing: Endpoint | None
) -> Iterator[str]:
    yield f"This changes {spec.name} ({existing['id']}):" if existing else "This creates:"
    for change in changes:
        old, new = ("(unset)" if change[side] is None else change[side] for side in ("old", "new"))
        yield f"  {change['key']}: {f'{old} -> ' if existing else ''}{new}"


def _cost(spec: EndpointSpec, prices: Prices) -> Iterator[str]:
    count = spec.gpu.count or 1
    each = sorted(count * pool.usd_per_hour for pool in prices.pools if pool.name in spec.gpu.pools)
    if not each or len(each) < len(spec.gpu.pools):
        yield f"The cost is not known: a pool is not in {prices.source}."
        return
    least, most = spec.workers.min or 0, spec.workers.max or 0
    span = " to ".join(dict.fromkeys(f"${price:.2f}" for price in (each[0], each[-1])))
    yield f"A worker costs {span} an hour while it starts, runs or waits for its idle timeout."
    yield f"With all {most} running: up to ${most * each[-1]:,.2f} an hour."
    if least:
        monthly = least * each[-1] * _HOURS_A_MONTH
        yield f"{least} never stop{'s' * (least == 1)}: up to ${monthly:,.0f} a month with no jobs."
    else:
        yield "With no jobs it scales to zero: $0 for GPUs."
    yield f"Disks and volumes are billed on top. Prices are from {prices.source}."


def _next_steps(endpoint: Endpoint, deployment: Deployment) -> Iterator[str]:
    base = url_of(endpoint) + ("/v1" if deployment.spec.load_balancer else "/openai/v1")
    yield f"Check it with: vllm-worker check {shlex.quote(deployment.spec.name)}"
    yield "Or call it from Python:"
    yield _SNIPPET.format(url=json.dumps(base)) + _SAMPLE_CALLS[deployment.use]
