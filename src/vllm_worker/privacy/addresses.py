"""Keeps from callers where the owner's things are. The owner's log and terminal show it."""

import ipaddress
import re
import socket

from vllm_worker.privacy.secrets import MASK
from vllm_worker.system import environment

# "bucket" is that of the examples in our hints.
_PUBLIC_HOSTS = re.compile(
    r"([\w-]+\.)*(huggingface\.co|hf\.co|github\.com|vllm\.ai|pytorch\.org|nvidia\.com|runpod\.io)"
    r"|bucket"
)
_URL = re.compile(r"""(?<=\w://)[^\s'"]*[^\s'".,:;)]""")
_HOST_IN_URL = re.compile(r"://(?:[^/\s]*@)?([\w.-]+)")
_IP_ADDRESS = re.compile(
    r"(?<![\w.])\d+(\.\d+){3}(?!\.?\w)|(?<![\w:])[\da-f]*(:[\da-f]*){2,7}(?!\w)"
)
# The folder that a bucket's files are kept in is named after it.
_BUCKETS_FOLDER = re.compile(r"(?<=\bs3--)[\w.-]+|(?<=\btos--)[\w.-]+")
_HOST_VARIABLES = ("MASTER_ADDR", "DATA_PARALLEL_ADDRESS", "TOS_ENDPOINT")
_OWNER_ONLY = re.compile(r" ?\[owner only: [^\]]*\]?")


def owner_only(text: str) -> str:
    """Marks a part of an error. The mark is in the text, so it lasts when errors are joined."""
    return f"[owner only: {text.replace('[', '(').replace(']', ')')}]"


def without_owners_parts(text: str) -> str:
    rest = _OWNER_ONLY.sub("", text)
    return rest if rest == text else rest.strip()


def hide_addresses(text: str) -> str:
    text = _URL.sub(lambda url: url[0] if _is_public(url[0].partition("/")[0]) else MASK, text)
    text = _IP_ADDRESS.sub(lambda found: MASK if _is_a_machines(found[0]) else found[0], text)
    for host in _owners_hosts():
        # A name such as "head" is a word too, so it counts only before a port or in quotes.
        is_word = host.isalpha()
        after = r"""(?=:\d|['")])""" if is_word else r"(?![\w/-])"
        text = re.sub(rf"(?<![\w./-]){re.escape(host)}{after}", MASK, text)
    return _BUCKETS_FOLDER.sub(MASK, text)


def _is_public(host: str) -> bool:
    return bool(_PUBLIC_HOSTS.fullmatch(host))


def _is_a_machines(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_unspecified)


def _owners_hosts() -> list[str]:
    variables = environment.read()
    hosts = {socket.gethostname(), *(variables.get(name, "") for name in _HOST_VARIABLES)}
    hosts.update(host for value in variables.values() for host in _HOST_IN_URL.findall(value))
    private = [host for host in hosts if host and not _is_public(host)]
    return sorted(private, key=len, reverse=True)
