"""Gives each fetch of a media URL its own cookie jar.

vLLM has one HTTP client for all jobs. If a host answered one caller's signed URL with a cookie,
that cookie would be sent along with the next caller's URL.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable

import aiohttp
import requests

from vllm_worker.engine.patches.replacing import replace

_GetSync = Callable[[], requests.Session]
_GetAsync = Callable[[], Awaitable[aiohttp.ClientSession]]


def keep_cookies_apart() -> None:
    """The connections stay shared, so the media guard still checks their addresses."""
    replace(
        "cookies",
        {
            "global_http_connection.get_sync_client": _with_own_sync_jar,
            "global_http_connection.get_async_client": _with_own_async_jar,
        },
    )


def _with_own_sync_jar(get_shared: _GetSync) -> _GetSync:
    def get_client() -> requests.Session:
        client = copy.copy(get_shared())
        client.cookies = requests.cookies.RequestsCookieJar()
        return client

    return get_client


def _with_own_async_jar(get_shared: _GetAsync) -> _GetAsync:
    async def get_client() -> aiohttp.ClientSession:
        shared = await get_shared()
        client = aiohttp.ClientSession(
            connector=shared.connector, connector_owner=False, trust_env=shared.trust_env
        )
        task = asyncio.current_task()
        if task:
            task.add_done_callback(lambda _: client.detach())
        return client

    return get_client
