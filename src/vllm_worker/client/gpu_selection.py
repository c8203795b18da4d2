"""Chooses an endpoint's pools and its number of GPUs, or checks those that it has."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from vllm_worker.client.endpoint_spec import EndpointSpec, invalid_option
from vllm_worker.client.gpu_choices import GpuChoice, choices_for, nothing_fits, preferred
from vllm_worker.client.model_profile import ModelProfile
from vllm_worker.client.pools import Prices
from vllm_worker.sizing import default_tensor_parallel
from vllm_worker.vllm_facts.facts import Facts

_MOST_FOR_SECOND_POOL = 1.75  # times the first pool's price


@dataclass(frozen=True)
class Site:
    """What RunPod says of the GPUs that an endpoint could get."""

    prices: Prices
    data_centers: Sequence[str] = ()  # those of the endpoint's volumes, or else its own


def choose_gpus(
    spec: EndpointSpec,
    named: Set[str],
    current: EndpointSpec | None,
    model: ModelProfile,
    site: Site,
    facts: Facts,
) -> Iterator[str]:
    """Sets the spec's pools and count, and yields what its owner should know of them."""
    gpu, prices = spec.gpu, site.prices
    known = [pool.name for pool in prices.pools]
    unknown = [name for name in gpu.pools if name not in known]
    if unknown and "gpu.pools" in named:
        message = f"{unknown[0]} is not a pool in {prices.source}."
        raise invalid_option(message, f"Use one of: {', '.join(known)}.")
    if unknown:
        yield f"warning: {unknown[0]} is not in {prices.source}, so the GPUs were not checked."
        return

    def fitting(count: int | None) -> list[GpuChoice]:
        return choices_for(model, prices, facts, count)

    if gpu.pools and not _in_all(gpu.pools, fitting(gpu.count)):
        if "gpu.pools" not in named:
            yield "The model does not run on the endpoint's GPUs, so others are chosen."
            gpu.pools = []
        if "gpu.count" not in named:
            gpu.count = None
    in_stock = {
        pool.name
        for pool in prices.pools
        if pool.has_stock(gpu.min_cuda, gpu.cuda_versions, site.data_centers, gpu.exclude)
    }
    if gpu.pools:
        chosen = _in_named_pools(gpu.pools, fitting(gpu.count), model)
        chosen = _in_named_pools(gpu.pools, fitting(max(each.count for each in chosen)), model)
    else:
        choices = fitting(gpu.count)
        if not choices:
            raise nothing_fits(model, f"any pool, with {gpu.count or 'up to 8'} GPUs")
        chosen = _with_second_pool(choices)
        # Stock changes by the hour, and an endpoint that has the best pools should keep them.
        if not (current and current.gpu.pools == [each.pool for each in chosen]):
            chosen = _with_second_pool([c for c in choices if c.pool in in_stock] or choices)
    gpu.pools, gpu.count = [each.pool for each in chosen], chosen[0].count
    yield from _drop_stray_exclusions(spec, prices)
    yield f"A worker holds a context of about {min(c.max_context for c in chosen):,} tokens."
    used = default_tensor_parallel(gpu.count, model.config)
    if used < gpu.count and not any("parallel_size" in flag for flag in model.settings.flags):
        yield f"warning: this model can be split over only {used} of the {gpu.count} GPUs."
    if not in_stock.intersection(gpu.pools):
        where = f" in {' or '.join(site.data_centers)}" if site.data_centers else ""
        yield f"warning: RunPod now has none of these GPUs free{where} with that CUDA version."


def _in_all(pools: Sequence[str], choices: Sequence[GpuChoice]) -> bool:
    return set(pools) <= {choice.pool for choice in choices}


def _in_named_pools(
    pools: Sequence[str], choices: Sequence[GpuChoice], model: ModelProfile
) -> list[GpuChoice]:
    """The fewest GPUs of each pool, in the owner's order."""
    fewest = {choice.pool: choice for choice in sorted(choices, key=lambda each: -each.count)}
    missing = [pool for pool in pools if pool not in fewest]
    if missing:
        raise nothing_fits(model, " or ".join(missing))
    return [fewest[pool] for pool in dict.fromkeys(pools)]


def _with_second_pool(choices: Sequence[GpuChoice]) -> list[GpuChoice]:
    """The second pool is for when the first has no free GPU."""
    first = preferred(choices)
    others = [
        choice
        for choice in choices
        if choice != first
        and choice.count == first.count
        and choice.max_context >= first.max_context
        and choice.usd_per_hour <= first.usd_per_hour * _MOST_FOR_SECOND_POOL
    ]
    return [first, *others[:1]]


def _drop_stray_exclusions(spec: EndpointSpec, prices: Prices) -> Iterator[str]:
    """RunPod refuses to exclude a type that is in none of the pools."""
    elsewhere = {c.name for p in prices.pools if p.name not in spec.gpu.pools for c in p.cards}
    for name in sorted(elsewhere.intersection(spec.gpu.exclude)):
        spec.gpu.exclude.remove(name)
        yield f"{name} is in none of the endpoint's pools, so it needs no exclusion."
