"""`vllm-worker deploy`: creates or updates an endpoint, once its owner has seen the cost."""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping

from vllm_worker.client import endpoint_body
from vllm_worker.client.deployment import Deployment, prepare_deployment
from vllm_worker.client.endpoint_spec import EndpointSpec, invalid_option
from vllm_worker.client.pools import Prices, find_prices
from vllm_worker.client.rest import KEY_HINT, Endpoint, RestClient, api_key
from vllm_worker.client.variables import shown, without_secrets
from vllm_worker.codes import Code
from vllm_worker.commands.deploy_options import parse_options
from vllm_worker.errors import WorkerError
from vllm_worker.system import environment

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
    environ = environment.read()
    key = api_key(environ)
    rest = RestClient(key, environ) if key else None
    endpoint = _find_endpoint(rest, options.name) if rest else Endpoint()
    prices = find_prices(environ)
    deployment = prepare_deployment(options, environ, endpoint, prices)
    spec = deployment.spec
    body = endpoint_body.to_update(spec, endpoint) if endpoint else endpoint_body.to_create(spec)
    if not body:
        print(f"{spec.name} is as asked already.")
    else:
        print(*_preview(body, endpoint), "", *deployment.notes, sep="\n")
        print(*_cost(spec, body.get("workers") or endpoint.get("workers") or {}, prices), sep="\n")
        if rest is None:
            raise WorkerError(Code.UNAUTHORIZED, "There is no key, so nothing was sent.", KEY_HINT)
        if not _is_confirmed(options):
            print("Nothing was changed. --yes goes ahead without asking.", file=sys.stderr)
            return 1
        endpoint = _send(rest, body, endpoint, spec)
    print(f"\nEndpoint id: {endpoint['id']}", *_next_steps(endpoint, deployment), sep="\n")
    return 0


def _find_endpoint(rest: RestClient, name: str) -> Endpoint:
    """The endpoint of that name, or an empty one if there is none."""
    matches = rest.endpoints_named(name)
    if len(matches) > 1:
        ids = ", ".join(endpoint["id"] for endpoint in matches)
        raise invalid_option(f"Several endpoints are named {name}: {ids}.", "Rename all but one.")
    return matches[0] if matches else Endpoint()


def _send(rest: RestClient, body: Endpoint, existing: Endpoint, spec: EndpointSpec) -> Endpoint:
    try:
        if existing:
            return existing | rest.update(existing["id"], body)
        return rest.create(body)
    except WorkerError as error:
        raise error.copy(message=without_secrets(error.message, spec.env)) from None


def _preview(body: Endpoint, existing: Endpoint) -> Iterator[str]:
    if existing:
        yield f"PATCH /v2/serverless/{existing['id']} changes {existing['name']}:"
        yield from (f"  {line}" for line in endpoint_body.differences(body, existing))
        return
    yield "POST /v2/serverless"
    env = {name: shown(name, value) for name, value in (body["env"] or {}).items()}
    yield json.dumps({**body, "env": env}, indent=2, ensure_ascii=False)


def _cost(spec: EndpointSpec, workers: Mapping[str, int | None], prices: Prices) -> Iterator[str]:
    each = sorted(spec.gpu_count * p.usd_per_hour for p in prices.pools if p.name in spec.pools)
    if len(each) < len(spec.pools):
        yield f"The cost is not known: a pool is not in {prices.source}."
        return
    least, most = workers.get("min") or 0, workers.get("max") or 0
    span = " to ".join(dict.fromkeys(f"${price:.2f}" for price in (each[0], each[-1])))
    yield f"A worker costs {span} an hour while it starts, runs or waits for its idle timeout."
    yield f"With all {most} running: up to ${most * each[-1]:,.2f} an hour."
    if least:
        monthly = least * each[-1] * _HOURS_A_MONTH
        yield f"{least} never stop{'s' * (least == 1)}: up to ${monthly:,.0f} a month with no jobs."
    else:
        yield "With no jobs it scales to zero: $0 for GPUs."
    yield f"Disks and volumes are billed on top. Prices are from {prices.source}."


def _is_confirmed(options: argparse.Namespace) -> bool:
    if options.yes or not sys.stdin.isatty():
        return bool(options.yes)
    try:
        return input("Go ahead? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _next_steps(endpoint: Endpoint, deployment: Deployment) -> Iterator[str]:
    urls = endpoint.get("requestUrls") or {}
    if deployment.spec.balances_load:
        target = (urls.get("base") or f"https://{endpoint['id']}.api.runpod.ai").rstrip("/")
        base = f"{target}/v1"
    else:
        target = endpoint["id"]
        run = urls.get("run") or f"https://api.runpod.ai/v2/{target}/run"
        base = f"{run.removesuffix('/run')}/openai/v1"
    yield f"Check it with: vllm-worker check {target}\nOr call it from Python:"
    yield _SNIPPET.format(url=json.dumps(base)) + _SAMPLE_CALLS[deployment.use]
