"""Gives each fetch of a media URL cookies of its own.

vLLM has one client for all jobs. A host that answers one caller's signed URL with a cookie would
get that cookie with the next caller's URL.
"""

import asyncio
import copy

import aiohttp
import requests
from vllm import connections


def keep_cookies_apart() -> None:
    """The connections stay shared, and with them the check of their addresses."""
    connection = connections.global_http_connection
    shared_sync, shared_async = connection.get_sync_client, connection.get_async_client

    def get_sync_client() -> requests.Session:
        client: requests.Session = copy.copy(shared_sync())
        client.cookies = requests.cookies.RequestsCookieJar()
        return client

    async def get_async_client() -> aiohttp.ClientSession:
        shared = await shared_async()
        client = aiohttp.ClientSession(
            connector=shared.connector, connector_owner=False, trust_env=shared.trust_env
        )
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: client.detach())
        return client

    connection.get_sync_client, connection.get_async_client = get_sync_client, get_async_client
