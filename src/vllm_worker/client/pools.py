"""RunPod's GPU pools and their prices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm_worker.client.rest import CatalogueGpu, RestClient, api_key
from vllm_worker.errors import WorkerError
from vllm_worker.vllm_facts.images import numbers_of

_DATE = "August 2026"
# Name: GB as sold, GiB that CUDA reports on the pool's smallest card, dollars a GPU-hour, and the
# compute capability of its oldest card.
_TABLE = {
    "AMPERE_16": (16, 15.6, 0.58, 86),
    "AMPERE_24": (24, 22.0, 0.68, 86),
    "ADA_24": (24, 23.5, 1.12, 89),
    "ADA_32_PRO": (32, 31.3, None, 120),
    "AMPERE_48": (48, 44.3, 1.22, 86),
    "ADA_48_PRO": (48, 44.3, 1.91, 89),
    "AMPERE_80": (80, 79.1, 2.74, 80),
    "BLACKWELL_96": (96, 94.9, 4.00, 120),
    "ADA_80_PRO": (80, 79.1, 4.18, 90),
    "HOPPER_141": (141, 139.7, 5.58, 90),
    "BLACKWELL_180": (180, 178.3, 8.64, 100),
}
_GENERATIONS = {"ADA": 89, "HOPPER": 90, "BLACKWELL": 120}  # for a pool that the table lacks
_OLDEST_CAPABILITY = 80
_LEAST_USABLE_SHARE = 0.92  # for a pool that the table lacks


@dataclass(frozen=True)
class Card:
    """One type of GPU in a pool. A list is None if the catalogue does not have it."""

    name: str
    is_free: bool
    free_in: list[str] | None  # data centres
    free_with: list[str] | None  # CUDA versions


@dataclass(frozen=True)
class Pool:
    name: str
    gb: int
    usd_per_hour: float
    cards: tuple[Card, ...] = ()

    @property
    def bytes(self) -> float:
        sold, reported, *_ = _TABLE.get(self.name, (None, 0))
        return (reported if sold == self.gb else self.gb * _LEAST_USABLE_SHARE) * 2**30

    @property
    def capability(self) -> int:
        if self.name in _TABLE:
            return _TABLE[self.name][3]
        return _GENERATIONS.get(self.name.partition("_")[0], _OLDEST_CAPABILITY)

    def has_stock(
        self,
        min_cuda: str | None,
        cuda_versions: Sequence[str] = (),
        data_centers: Sequence[str] = (),
        excluded: Sequence[str] = (),
    ) -> bool:
        """True unless the catalogue shows that no worker could get one of its cards now."""

        def suits(version: str) -> bool:
            is_listed = version in cuda_versions or not cuda_versions
            return is_listed and numbers_of(version) >= numbers_of(min_cuda or "0")

        return not self.cards or any(
            card.is_free
            and card.name not in excluded
            and (card.free_with is None or any(map(suits, card.free_with)))
            and (card.free_in is None or not data_centers or set(card.free_in) & set(data_centers))
            for card in self.cards
        )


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
    pools = [Pool(name, gb, price) for name, (gb, _, price, _) in _TABLE.items() if price]
    return Prices(pools, f"a table of {_DATE} ({why})")


def _from_catalogue(rest: RestClient) -> list[Pool]:
    """A worker may get any card of its pool, so the smallest and most expensive ones count."""
    pools: dict[str, Pool] = {}
    for gpu in rest.gpus():
        name, memory = gpu.get("pool"), gpu.get("memory")
        price = (gpu.get("price") or {}).get("serverless")
        if name and price and memory and gpu.get("manufacturer", "NVIDIA") == "NVIDIA":
            known = pools.get(name, Pool(name, memory, price))
            cards = (*known.cards, _card_of(gpu))
            pools[name] = Pool(name, min(known.gb, memory), max(known.usd_per_hour, price), cards)
    return list(pools.values())


def _card_of(gpu: CatalogueGpu) -> Card:
    places, versions = gpu.get("dataCenters"), gpu.get("cudaVersions")
    return Card(
        gpu.get("id", ""),
        gpu.get("availability") != "NONE",
        [each["id"] for each in places if each["availability"] != "NONE"] if places else None,
        [each["version"] for each in versions if each["available"]] if versions else None,
    )
