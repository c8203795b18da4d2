"""`vllm-worker plan`: which GPUs a model needs, and what they cost."""

import argparse
import json
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

from vllm_worker.client import first_start
from vllm_worker.client.gpu_choices import (
    GpuChoice,
    choices_for,
    job_tokens,
    nothing_fits,
    preferred,
)
from vllm_worker.client.image_contents import image_contents, release_option
from vllm_worker.client.model_profile import profile_model, warnings_for
from vllm_worker.client.pools import find_prices
from vllm_worker.client.variables import shown, workers_variables
from vllm_worker.privacy.secrets import mask_secrets
from vllm_worker.sizing.kv_cache import kv_cache
from vllm_worker.system import environment
from vllm_worker.vllm_facts.images import DEFAULT_RELEASE

_FORMAT_VERSION = 1
_EXAMPLES = """examples:
  vllm-worker plan Qwen/Qwen3-8B
  MAX_MODEL_LEN=32768 KV_CACHE_DTYPE=fp8 vllm-worker plan Qwen/Qwen3-32B --json"""
_ACCURACY = "These are estimates. The cache may be off by 1 GB a GPU; docs/performance.md says why."


@dataclass(frozen=True)
class Plan:
    """What the command prints. Its fields are the keys of --json."""

    format_version: int
    model: str
    weights_bytes: int
    kv_bytes_per_token: float
    kv_layout_known: bool
    job_tokens: int
    choices: list[GpuChoice]
    preferred: GpuChoice | None  # what `deploy` would choose
    prices: str
    disk_gb: int
    min_cuda_version: str
    variables: dict[str, str]
    warnings: list[str]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker plan",
        description="Show the GPUs that a model fits, by price. The worker's variables apply.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", nargs="?", help="a Hub id, folder or URI (default: MODEL_NAME)")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument(
        "--vllm",
        type=release_option,
        metavar="RELEASE",
        help=f"the VLLM_VERSION of the worker's image (default: {DEFAULT_RELEASE})",
    )
    arguments = parser.parse_args(argv)
    variables = environment.read() | ({"MODEL_NAME": arguments.model} if arguments.model else {})
    if not variables.keys() & {"MODEL_NAME", "VLLM_CONFIG_FILE", "VLLM_EXTRA_ARGS"}:
        parser.error("name a model, or set MODEL_NAME")
    image = image_contents(arguments.vllm)
    with ThreadPoolExecutor(1) as executor:
        pending_prices = executor.submit(find_prices, variables)
        model = profile_model(variables, image.facts)
        prices = pending_prices.result()
    cache = kv_cache(model.config, model.settings.flags)
    to_set = first_start.timeout_variables(model.files_bytes)
    to_set |= workers_variables(variables, image.facts)
    choices = choices_for(model, prices, image.facts)
    in_stock = {pool.name for pool in prices.pools if pool.has_stock(image.cuda)}
    free = [choice for choice in choices if choice.pool in in_stock]
    plan = Plan(
        format_version=_FORMAT_VERSION,
        model=model.settings.model,
        weights_bytes=model.weights_bytes,
        kv_bytes_per_token=cache.all_bytes_a_token,
        kv_layout_known=cache.doubt is None,
        job_tokens=job_tokens(model),
        choices=choices,
        preferred=preferred(free or choices) if choices else None,
        prices=prices.source,
        disk_gb=first_start.disk_gb(model.files_bytes),
        min_cuda_version=image.cuda,
        variables={name: shown(name, value) for name, value in sorted(to_set.items())},
        warnings=[*image.warnings(), *warnings_for(model)],
    )
    text = json.dumps(asdict(plan), indent=2) if arguments.json else "\n".join(_lines(plan))
    print(mask_secrets(text))
    if not plan.choices:
        raise nothing_fits(model)
    return 0


def _lines(plan: Plan) -> Iterator[str]:
    weights, kv = plan.weights_bytes / 1e9, plan.kv_bytes_per_token / 1e3
    yield f"{plan.model}: {weights:.1f} GB of weights, {kv:,.0f} kB of KV cache a token"
    if plan.choices:
        jobs = f"Jobs of {plan.job_tokens:,} tokens"
        yield f"\n{'Pool':<15}{'GPUs':<12}{'Context':>9}  {jobs}  $/hour"
        for choice in plan.choices:
            gpus = f"{choice.count} x {choice.gpu_gb} GB"
            row = f"{choice.pool:<15}{gpus:<12}{choice.max_context:>9,}"
            row += f"  {choice.jobs or 'any':>{len(jobs)}}  {choice.usd_per_hour:>6.2f}"
            yield row + "  <- deploy's choice" * (choice == plan.preferred)
        yield f"\nPrices are for one running worker, from {plan.prices}.\n{_ACCURACY}"
    yield f"\nCUDA version: {plan.min_cuda_version} or later"
    yield f"Container disk: {plan.disk_gb} GB\nVariables:"
    yield from (f"  {name}={shlex.quote(value)}" for name, value in plan.variables.items())
    yield from (f"warning: {warning}" for warning in plan.warnings)
