"""Detects requests that another site's web page made the owner's browser send.

Listening on loopback is not enough to keep such a page out. It can post to any address (cross-site
request forgery), and it can point its own host name at loopback (DNS rebinding).
"""

import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

# Names for this machine, including those by which a container reaches its host. Nobody else can
# register them.
_THIS_MACHINE = ("localhost", "0.0.0.0", "host.docker.internal", "host.containers.internal")


def is_this_machine(host: str) -> bool:
    try:
        return host in _THIS_MACHINE or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.endswith(".localhost")


def has_foreign_host(headers: Mapping[str, str]) -> bool:
    """Whether the Host header names another machine. Header names must be in lower case."""
    return "host" in headers and not _is_local(f"//{headers['host']}")


def is_from_foreign_page(headers: Mapping[str, str], allowed: Collection[str] = ()) -> bool:
    """Whether a browser sent the request for a site that is neither local nor `allowed`."""
    if "*" in allowed:
        return False
    if "origin" in headers:
        return headers["origin"] not in allowed and not _is_local(headers["origin"])
    return headers.get("sec-fetch-site") == "cross-site"  # images and links send no Origin


def _is_local(url: str) -> bool:
    try:
        return is_this_machine(urlsplit(url).hostname or "")
    except ValueError:
        return False
