"""Keeps media URLs away from private addresses.

The guard checks the IP address that each connection is opened to. A check of the URL would miss a
redirect, and a name that resolves differently the second time. vLLM itself refuses local files.
"""

import ipaddress
import logging
import socket
import urllib.request
from collections.abc import Callable

import aiohttp
import requests
import urllib3
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPConnection

from vllm_worker.engine.patches.replacing import replace

logger = logging.getLogger(__name__)

Check = Callable[[str], None]

# IPv6 ranges whose last 32 bits are an IPv4 address: mapped, compatible, and NAT64.
_CARRY_IPV4 = tuple(map(ipaddress.IPv6Network, ("::ffff:0:0/96", "::/96", "64:ff9b::/96")))


def install_media_guard() -> None:
    """Give the connection that vLLM fetches all media through clients that check each address."""
    from vllm.exceptions import VLLMValidationError

    def check(address: str) -> None:
        if not is_public(address):
            # vLLM passes this type on as it is, with no retry. The address is left out: the
            # caller has no business learning what the names of this network resolve to.
            raise VLLMValidationError("A media URL leads to a host that is not a public address.")

    sync_client = _sync_client(check)
    async_client: aiohttp.ClientSession | None = None

    async def get_async_client() -> aiohttp.ClientSession:
        nonlocal async_client
        if async_client is None or async_client.closed:
            async_client = _async_client(check)
        return async_client

    replace(
        "media_guard",
        {
            "global_http_connection.get_sync_client": lambda _: lambda: sync_client,
            "global_http_connection.get_async_client": lambda _: get_async_client,
        },
    )
    if urllib.request.getproxies().keys() & {"http", "https", "all"}:
        logger.warning(
            "Media URLs are fetched without the proxy, which would hide the address they lead to. "
            "Set ALLOW_PRIVATE_MEDIA_URLS=true to use it."
        )


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if any(ip in network for network in _CARRY_IPV4):
            ip = ipaddress.IPv4Address(ip.packed[-4:])
        elif ip.sixtofour:
            ip = ip.sixtofour
        elif ip.is_site_local:
            return False
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


def _async_client(check: Check) -> aiohttp.ClientSession:
    def open_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = address_info
        check(str(address[0]))
        return socket.socket(family, kind, protocol)

    # Addresses are tried in turn, because a race between them would swallow the refusal.
    connector = aiohttp.TCPConnector(socket_factory=open_socket, happy_eyeballs_delay=None)
    return aiohttp.ClientSession(connector=connector, trust_env=False)


def _sync_client(check: Check) -> requests.Session:
    def open_socket(connection: HTTPConnection) -> socket.socket:
        cause = None
        for *_, address in socket.getaddrinfo(connection.host, None, type=socket.SOCK_STREAM):
            host = str(address[0])
            check(host)
            try:
                return urllib3.util.connection.create_connection(
                    (host, connection.port), connection.timeout
                )
            except OSError as error:
                cause = error
        raise OSError(f"Cannot connect to host {connection.host}") from cause

    def checked(pool: type[urllib3.HTTPConnectionPool]) -> type:
        connection = type("CheckedConnection", (pool.ConnectionCls,), {"_new_conn": open_socket})
        return type("CheckedPool", (pool,), {"ConnectionCls": connection})

    adapter = HTTPAdapter()
    pools = {
        "http": checked(urllib3.HTTPConnectionPool),
        "https": checked(urllib3.HTTPSConnectionPool),
    }
    replace(
        "media_guard_pools",
        {"PoolManager.pool_classes_by_scheme": lambda _: pools},
        on={"PoolManager": adapter.poolmanager},
    )
    session = requests.Session()
    session.trust_env = False
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    return session
