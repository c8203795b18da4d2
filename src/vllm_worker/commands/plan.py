"""`vllm-worker plan`: which GPUs a model needs, and what they cost."""

import argparse
import json
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from vllm_worker.client import proposal
from vllm_worker.client.model import examine, warnings_for
from vllm_worker.client.pools import find_prices
from vllm_worker.client.variables import shown, workers_variables
from vllm_worker.privacy.secrets import mask_secrets
from vllm_worker.sizing.kv_cache import kv_cache
from vllm_worker.system import environment
from vllm_worker.vllm_facts.facts import image_facts

_FORMAT_VERSION = 1
_EXAMPLES = """examples:
  vllm-worker plan Qwen/Qwen3-8B
  MAX_MODEL_LEN=32768 KV_CACHE_DTYPE=fp8 vllm-worker plan Qwen/Qwen3-32B --json"""
_ERROR = "These are estimates. The cache may be off by 1 GB a GPU; docs/performance.md says why."


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker plan",
        description="Show the GPUs that a model fits, by price. The worker's variables apply.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", nargs="?", help="a Hub id, folder or URI (default: MODEL_NAME)")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    arguments = parser.parse_args(argv)
    variables = environment.read() | ({"MODEL_NAME": arguments.model} if arguments.model else {})
    if not variables.keys() & {"MODEL_NAME", "VLLM_CONFIG_FILE", "VLLM_EXTRA_ARGS"}:
        parser.error("name a model, or set MODEL_NAME")
    facts = image_facts()
    with ThreadPoolExecutor(1) as side:
        asking = side.submit(find_prices, variables)
        model, prices = examine(variables, facts), asking.result()
    cache, choices = (
        kv_cache(model.config, model.settings.flags),
        proposal.choices_for(model, prices, facts),
    )
    to_set = proposal.start_variables(model.files_bytes) | workers_variables(variables, facts)
    report = {
        "format_version": _FORMAT_VERSION,
        "model": model.settings.model,
        "weights_bytes": model.weights_bytes,
        "kv_bytes_per_token": cache.all_bytes_a_token,
        "kv_layout_known": cache.doubt is None,
        "job_tokens": proposal.job_tokens(model),
        "choices": [asdict(choice) for choice in choices],
        "prices": prices.source,
        "disk_gb": proposal.disk_gb(model.files_bytes),
        "variables": {name: shown(name, value) for name, value in sorted(to_set.items())},
        "warnings": list(warnings_for(model)),
    }
    print(
        mask_secrets(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    )
    if not choices:
        raise proposal.nothing_fits(model)
    return 0


def _lines(report: dict[str, Any]) -> Iterator[str]:
    weights, kv = report["weights_bytes"] / 1e9, report["kv_bytes_per_token"] / 1e3
    yield f"{report['model']}: {weights:.1f} GB of weights, {kv:,.0f} kB of KV cache a token"
    if report["choices"]:
        jobs = f"Jobs of {report['job_tokens']:,} tokens"
        yield f"\n{'Pool':<15}{'GPUs':<12}{'Context':>9}  {jobs}  $/hour"
        for choice in report["choices"]:
            gpus, at_once = f"{choice['count']} x {choice['gpu_gb']} GB", choice["jobs"] or "any"
            row = f"{choice['pool']:<15}{gpus:<12}{choice['max_context']:>9,}"
            yield f"{row}  {at_once:>{len(jobs)}}  {choice['usd_per_hour']:>6.2f}"
        yield f"\nPrices are for one running worker, from {report['prices']}.\n{_ERROR}"
    yield f"\nContainer disk: {report['disk_gb']} GB\nVariables:"
    yield from (f"  {name}={shlex.quote(value)}" for name, value in report["variables"].items())
    yield from (f"warning: {warning}" for warning in report["warnings"])
