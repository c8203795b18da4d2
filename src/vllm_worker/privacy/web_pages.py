"""Tells a request that a stranger's web page made the owner's browser send.

A page can post to any address, loopback too, and can point its own name at that address.
"""

import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

# By which a container reaches the machine that it runs on. No stranger can own these.
_THIS_MACHINE = ("localhost", "0.0.0.0", "host.docker.internal", "host.containers.internal")


def is_this_machine(host: str) -> bool:
    try:
        return host in _THIS_MACHINE or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.endswith(".localhost")


def has_foreign_host(headers: Mapping[str, str]) -> bool:
    """For a listener on loopback. The names of `headers` are in lower case."""
    return "host" in headers and not _is_local(f"//{headers['host']}")


def is_from_foreign_page(headers: Mapping[str, str], allowed: Collection[str] = ()) -> bool:
    if "*" in allowed:
        return False
    if "origin" in headers:
        return headers["origin"] not in allowed and not _is_local(headers["origin"])
    return headers.get("sec-fetch-site") == "cross-site"  # a picture or a link has no Origin


def _is_local(url: str) -> bool:
    try:
        return is_this_machine(urlsplit(url).hostname or "")
    except ValueError:
        return False
