"""Posts a finished job's status to its `webhook` URL, as RunPod does."""

import asyncio
import logging
from collections.abc import Mapping

import aiohttp
from aiohttp_retry import ListRetry, RetryClient
from yarl import URL

from vllm_worker.emulator import bodies

logger = logging.getLogger(__name__)

ATTEMPTS = 3
PAUSE_SECONDS = 10.0
_TIMEOUT = aiohttp.ClientTimeout(total=30)


def checked_webhook(value: object) -> str | None:
    if value is None or value == "":
        return None
    try:
        if isinstance(value, str) and URL(value).scheme in ("http", "https") and URL(value).host:
            return value
    except ValueError:
        pass
    raise bodies.refusal("webhook must be an http:// or https:// URL")


class Webhooks:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def call(self, url: str, body: Mapping[str, object]) -> None:
        task = asyncio.create_task(_post(url, body))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def _is_accepted(reply: aiohttp.ClientResponse) -> bool:
    return reply.status == 200


async def _post(url: str, body: Mapping[str, object]) -> None:
    failures = (aiohttp.ClientError, TimeoutError)
    retries = ListRetry(
        [PAUSE_SECONDS] * ATTEMPTS, exceptions=failures, evaluate_response_callback=_is_accepted
    )
    # The library logs each exception, whose text holds the URL, and the URL may hold a key.
    silent = logging.Logger("webhook retries", logging.CRITICAL)
    try:
        async with (
            RetryClient(logger=silent, retry_options=retries, timeout=_TIMEOUT) as client,
            client.post(url, json=body, allow_redirects=False) as reply,
        ):
            if await _is_accepted(reply):
                return
            cause = f"HTTP {reply.status}"
    except failures as error:
        cause = type(error).__name__
    logger.warning("job %s: the webhook failed %d times (%s)", body["id"], ATTEMPTS, cause)
