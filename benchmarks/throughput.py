"""Tokens a second, in close pairs: a shared machine drifts by more than the two sides differ."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import servers
from benchmarks.servers import Server

# name -> jobs at once, tokens in each reply, pairs
LOADS = {
    "tokens/s, 1 job, long": (1, 64, 10),
    "tokens/s, 1 job, short": (1, 8, 30),
    "tokens/s, 30 jobs, long": (30, 64, 6),
    "tokens/s, 30 jobs, short": (30, 8, 24),
}
_numbers = itertools.count(1000)  # prompts differ from their start, so none is cached


def tokens_per_second(server: Server, jobs: int, tokens: int) -> float:
    def generate(number: int) -> int:
        prompt = f"{number}. Once upon a time"
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return int(server.complete(body)["usage"]["completion_tokens"])

    started = time.monotonic()
    with ThreadPoolExecutor(jobs) as pool:
        total = sum(pool.map(generate, itertools.islice(_numbers, jobs)))
    return total / (time.monotonic() - started)


def measure(model: str, volume: Path, caches: Path) -> Iterator[tuple[str, str, float]]:
    """Yields row, side and tokens a second. One side runs while the other is paused."""
    flags = servers.SIDE_BY_SIDE_FLAGS
    with contextlib.ExitStack() as stack:
        sides: dict[str, Server] = {}
        for side, starting in (
            ("baseline", servers.baseline(model, volume, caches, offline=True, flags=flags)),
            ("ours", servers.ours(model, volume, flags=flags)),
        ):
            sides[side] = server = stack.enter_context(starting)
            tokens_per_second(server, 30, 2)  # opens the connections
            stack.callback(server.resume)
            server.pause()
        order = list(sides)
        for row, (jobs, tokens, pairs) in LOADS.items():
            for _ in range(pairs):
                order.reverse()
                for side in order:
                    sides[side].resume()
                    yield row, side, tokens_per_second(sides[side], jobs, tokens)
                    sides[side].pause()
