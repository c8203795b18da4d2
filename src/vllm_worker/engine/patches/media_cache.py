"""Caches processed media in the worker's process, and sends them along with each request.

By default vLLM caches them in the engine's process, and the worker's process only notes which ones
it has sent. It notes that too early: if the first job with an image is refused, cancelled or
overtaken, the next job arrives without the image and fails. vLLM itself uses the cache that is
chosen here when it runs with data parallelism.
"""

import functools
from collections.abc import Callable

from vllm_worker.engine.patches.replacing import replace

_Choose = Callable[[object], str | None]


@functools.cache
def install() -> None:
    replace("media_cache", {"_get_cache_type": _never_in_the_engine}, at_import=True)


def _never_in_the_engine(choose: _Choose) -> _Choose:
    def choose_cache_type(config: object) -> str | None:
        kind = choose(config)
        return "processor_only" if kind == "lru" else kind

    return choose_cache_type
