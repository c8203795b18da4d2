"""RunPod's GPU pools and their prices."""

from collections.abc import Mapping
from dataclasses import dataclass

from vllm_worker.client.rest import RestClient, api_key
from vllm_worker.errors import WorkerError

_DATE = "August 2026"
# Name: GB as sold, GiB that CUDA reports on the pool's smallest card, dollars a GPU-hour.
_TABLE = {
    "AMPERE_16": (16, 15.6, 0.58),
    "AMPERE_24": (24, 22.0, 0.68),
    "ADA_24": (24, 23.5, 1.12),
    "ADA_32_PRO": (32, 31.3, None),
    "AMPERE_48": (48, 44.3, 1.22),
    "ADA_48_PRO": (48, 44.3, 1.91),
    "AMPERE_80": (80, 79.1, 2.74),
    "BLACKWELL_96": (96, 94.9, 4.00),
    "ADA_80_PRO": (80, 79.1, 4.18),
    "HOPPER_141": (141, 139.7, 5.58),
    "BLACKWELL_180": (180, 178.3, 8.64),
}
_LEAST_USABLE_SHARE = 0.92  # for a pool that the table lacks


@dataclass(frozen=True)
class Pool:
    name: str
    gb: int
    usd_per_hour: float

    @property
    def bytes(self) -> float:
        sold, reported, _ = _TABLE.get(self.name, (None, 0, None))
        return (reported if sold == self.gb else self.gb * _LEAST_USABLE_SHARE) * 2**30


@dataclass(frozen=True)
class Prices:
    pools: list[Pool]
    source: str


def find_prices(variables: Mapping[str, str]) -> Prices:
    why = "set RUNPOD_API_KEY for today's"
    try:
        key = api_key(variables)
        if key:
            pools = _from_catalogue(RestClient(key, variables))
            if pools:
                return Prices(pools, "RunPod's catalogue, today")
            why = "RunPod's catalogue has no serverless prices"
    except WorkerError as error:
        why = error.message.rstrip(".")
    pools = [Pool(name, gb, price) for name, (gb, _, price) in _TABLE.items() if price]
    return Prices(pools, f"a table of {_DATE} ({why})")


def _from_catalogue(rest: RestClient) -> list[Pool]:
    """A worker may get any card of its pool, so the smallest and most expensive ones count."""
    pools: dict[str, Pool] = {}
    for gpu in rest.gpus():
        name, memory = gpu.get("pool"), gpu.get("memory")
        price = (gpu.get("price") or {}).get("serverless")
        if name and price and memory and gpu.get("manufacturer", "NVIDIA") == "NVIDIA":
            known = pools.get(name, Pool(name, memory, price))
            pools[name] = Pool(name, min(known.gb, memory), max(known.usd_per_hour, price))
    return list(pools.values())
