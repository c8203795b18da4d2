"""`vllm-worker deploy`: creates or updates an endpoint, once its owner has seen the cost."""

import argparse
import json
import sys
from collections.abc import Iterator

from vllm_worker.client import endpoint_body
from vllm_worker.client.endpoint_body import EndpointSpec
from vllm_worker.client.endpoint_spec import wishes_for
from vllm_worker.client.pools import Prices, find_prices
from vllm_worker.client.rest import KEY_HINT, Json, Rest, api_key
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
_ASK = {
    "chat": """messages = [{"role": "user", "content": "Hello"}]
reply = client.chat.completions.create(model=model, messages=messages, max_tokens=200)
print(reply.choices[0].message.content)""",
    "text": """print(client.completions.create(model=model, prompt="Hello").choices[0].text)""",
    "other": "print(model)",
}


def main(argv: list[str]) -> int:
    options, environ = parse_options(argv), environment.read()
    rest = Rest(key, environ) if (key := api_key(environ)) else None
    existing = endpoint_body.find(rest, options.name) if rest else None
    prices = find_prices(environ)
    wishes, use, notes = wishes_for(options, environ, existing, prices)
    body = (
        endpoint_body.to_update(wishes, existing) if existing else endpoint_body.to_create(wishes)
    )
    if existing and not body:
        print(f"{wishes.name} is as asked already.")
    else:
        workers = body.get("workers") or (existing or {}).get("workers") or {}
        print(*_request(body, existing), "", *notes, *_cost(wishes, workers, prices), sep="\n")
        if rest is None:
            raise WorkerError(Code.UNAUTHORIZED, "There is no key, so nothing was sent.", KEY_HINT)
        if not _is_confirmed(options):
            print("Nothing was changed. --yes goes ahead without asking.", file=sys.stderr)
            return 1
        existing = _send(rest, body, existing, wishes)
    assert existing
    print(f"\nEndpoint id: {existing['id']}", *_next_steps(existing, wishes, use), sep="\n")
    return 0


def _send(rest: Rest, body: Json, existing: Json | None, wishes: EndpointSpec) -> Json:
    try:
        if existing:
            return existing | rest.update(existing["id"], body)
        return endpoint_body.create_once(rest, body)
    except WorkerError as error:
        message = without_secrets(error.message, wishes.env)
        raise error.copy(message=message) from None


def _request(body: Json, existing: Json | None) -> Iterator[str]:
    if existing:
        yield f"PATCH /v2/serverless/{existing['id']} changes {existing['name']}:"
        yield from (f"  {line}" for line in endpoint_body.differences(body, existing))
        return
    yield "POST /v2/serverless"
    env = {name: shown(name, value) for name, value in body["env"].items()}
    yield json.dumps(body | {"env": env}, indent=2, ensure_ascii=False)


def _cost(wishes: EndpointSpec, workers: Json, prices: Prices) -> Iterator[str]:
    each = sorted(wishes.count * p.usd_per_hour for p in prices.pools if p.name in wishes.pools)
    if len(each) < len(wishes.pools):
        yield f"The cost is not known: a pool is not in {prices.source}."
        return
    least, most = workers.get("min", 0), workers.get("max", 0)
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


def _next_steps(made: Json, wishes: EndpointSpec, use: str) -> Iterator[str]:
    urls = made.get("requestUrls") or {}
    if wishes.balances_load:
        target = urls.get("base", f"https://{made['id']}.api.runpod.ai").rstrip("/")
        base = f"{target}/v1"
    else:
        target, run = made["id"], urls.get("run", f"https://api.runpod.ai/v2/{made['id']}/run")
        base = f"{run.removesuffix('/run')}/openai/v1"
    yield f"Check it with: vllm-worker check {target}\nOr call it from Python:"
    yield _SNIPPET.format(url=json.dumps(base)) + _ASK[use]
