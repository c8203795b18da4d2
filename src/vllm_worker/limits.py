"""How much one job may ask of a worker. Each field has a variable: its name in upper case."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError


@dataclass(frozen=True)
class JobLimits:
    max_job_bytes: int = 32_000_000
    max_job_values: int = 500_000
    max_job_messages: int = 10_000
    max_job_n: int = 256
    max_job_sequences: int = 4096
    max_job_tokens: int = 8_000_000
    max_job_logprobs: int = 500_000
    max_job_pixels: int = 160_000_000
    max_prompt_characters: int | None = None
    max_schema_properties: int = 5000
    max_grammar_seconds: float = 30

    def characters_for(self, context_length: int) -> int:
        return self.max_prompt_characters or max(2_000_000, 8 * context_length)

    def check(self, field: str, amount: int, what: str) -> None:
        """`what` is a plural that follows "The job has 12,345"."""
        limit = getattr(self, field)
        if amount > limit:
            raise exceeded(f"The job has {amount:,} {what}", limit, field.upper())


class Room:
    """A semaphore for several amounts at once, such as `Room(calls=8, bytes=10**8)`.

    Holders enter in the order in which they came. An empty room admits a holder of any size.
    """

    def __init__(self, **sizes: int) -> None:
        self._sizes = sizes
        self._held: dict[object, dict[str, int]] = {}
        self._totals: Counter[str] = Counter()
        self._door = asyncio.Lock()
        self._changed = asyncio.Event()

    async def enter(self, holder: object, **amounts: int) -> None:
        """Waits until every amount is within its size, even one that this holder does not use."""
        async with self._door:
            while self._held and not self._fits(amounts):
                self._changed.clear()
                await self._changed.wait()
            self._held[holder] = {}
            self.change(holder, **amounts)

    def change(self, holder: object, **amounts: int) -> None:
        """Sets a holder's amounts, if it is inside. It never waits, so there is no deadlock."""
        held = self._held.get(holder)
        if held is None:
            return
        for name, amount in amounts.items():
            self._totals[name] += amount - held.get(name, 0)
            held[name] = amount
        self._changed.set()

    def leave(self, holder: object) -> None:
        self._totals.subtract(self._held.pop(holder, {}))
        self._changed.set()

    def _fits(self, amounts: dict[str, int]) -> bool:
        sizes = self._sizes.items()
        return all(self._totals[name] + amounts.get(name, 0) <= size for name, size in sizes)


def exceeded(fact: str, limit: float, variable: str) -> WorkerError:
    shown = f"{limit:,}" if isinstance(limit, int) else f"{limit:g}"
    return WorkerError(
        Code.LIMIT_EXCEEDED,
        f"{fact}; the limit, {variable}, is {shown}.",
        f"Send less in one job, or have the endpoint's owner raise {variable}.",
    )
