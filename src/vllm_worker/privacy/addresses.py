"""Hides the owner's URLs, hosts and buckets from callers. The owner's log still shows them."""

import ipaddress
import re
import socket

from vllm_worker.privacy.secrets import MASK
from vllm_worker.system import environment

# "bucket" is the host in the example addresses of our hints, such as s3://bucket/prefix.
_PUBLIC_HOSTS = re.compile(
    r"([\w-]+\.)*(huggingface\.co|hf\.co|github\.com|vllm\.ai|pytorch\.org|nvidia\.com|runpod\.io)"
    r"|bucket"
)
_URL = re.compile(r"""(?<=\w://)[^\s'"]*[^\s'".,:;)]""")
_HOST_IN_URL = re.compile(r"://(?:[^/\s]*@)?([\w.-]+)")
_IP_ADDRESS = re.compile(
    r"(?<![\w.])\d+(\.\d+){3}(?!\.?\w)|(?<![\w:])[\da-f]*(:[\da-f]*){2,7}(?!\w)"
)
# A bucket's cache folder has the bucket's name in it.
_BUCKETS_FOLDER = re.compile(r"(?<=\bs3--)[\w.-]+|(?<=\btos--)[\w.-]+")
_HOST_VARIABLES = ("MASTER_ADDR", "DATA_PARALLEL_ADDRESS", "TOS_ENDPOINT")
_OWNER_ONLY = re.compile(r" ?\[owner only: [^\]]*\]?")


def owner_only(text: str) -> str:
    """Marks a part of an error's text as not for callers.

    The mark is part of the text, so it survives when one error is quoted in another.
    """
    return f"[owner only: {text.replace('[', '(').replace(']', ')')}]"


def without_owners_parts(text: str) -> str:
    rest = _OWNER_ONLY.sub("", text)
    return rest if rest == text else rest.strip()


def hide_addresses(text: str) -> str:
    text = _URL.sub(lambda url: url[0] if _is_public(url[0].partition("/")[0]) else MASK, text)
    text = _IP_ADDRESS.sub(lambda found: MASK if _is_machine_address(found[0]) else found[0], text)
    for host in _owners_hosts():
        # A host such as "head" is also an ordinary word, so it is hidden only before a port, a
        # quote or a closing bracket.
        is_word = host.isalpha()
        after = r"""(?=:\d|['")])""" if is_word else r"(?![\w/-])"
        text = re.sub(rf"(?<![\w./-]){re.escape(host)}{after}", MASK, text)
    return _BUCKETS_FOLDER.sub(MASK, text)


def _is_public(host: str) -> bool:
    return bool(_PUBLIC_HOSTS.fullmatch(host))


def _is_machine_address(text: str) -> bool:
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
