"""Tells a job's `webhook` how the job ended, as RunPod does."""

import asyncio
import logging
from typing import Any

import aiohttp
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

    def call(self, url: str, body: dict[str, Any]) -> None:
        self._tasks.add(task := asyncio.create_task(_post(url, body)))
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def _post(url: str, body: dict[str, Any]) -> None:
    async with aiohttp.ClientSession(timeout=_TIMEOUT) as session:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                async with session.post(url, json=body, allow_redirects=False) as reply:
                    if reply.status == 200:
                        return
                    cause = f"HTTP {reply.status}"
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = type(error).__name__  # its text holds the URL, which may hold a key
            logger.warning("job %s: webhook call %d failed (%s)", body["id"], attempt, cause)
            if attempt < ATTEMPTS:
                await asyncio.sleep(PAUSE_SECONDS)
