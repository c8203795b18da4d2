"""Tells a variable's real text from what web forms and Kubernetes put around it or in its place."""

import re
from collections.abc import Mapping

_QUOTES = {'"': '"', "'": "'", "`": "`", "\u201c": "\u201d", "\u2018": "\u2019"}
_PADDING = " \t\r\n\xa0\u200b\ufeff"
BLANK_WORDS = ("", "none", "null", "undefined")
# Kubernetes describes each Service to every pod: one named `vllm` sets VLLM_PORT=tcp://...
_SERVICE_ADDRESS = re.compile(r"(tcp|udp|sctp)://\S+:\d+")
_SERVICE_NAME = re.compile(r".+_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")


def clean(text: str) -> str:
    """Drop the spaces and quotes that a form field keeps and a shell would not."""
    text = text.strip(_PADDING)
    while len(text) > 1 and _QUOTES.get(text[0]) == text[-1]:
        inner = text[1:-1]
        if re.search(f"{text[-1]}[ ,]+{text[0]}", inner) and not re.match(r"\s*[{\[]", inner):
            break  # "a", "b" is a list of quoted words
        text = inner.strip(_PADDING)
    return text


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and clean(value).lower() in BLANK_WORDS)


def is_service_link(name: str, value: str) -> bool:
    is_address = name.endswith("_PORT") and _SERVICE_ADDRESS.fullmatch(value)
    return bool(is_address or _SERVICE_NAME.fullmatch(name))


def usable_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Without what a console's blank fields and Kubernetes' service links put there."""
    return {
        name: value
        for name, value in environ.items()
        # Empty is a value for this one: it hides every GPU.
        if name == "CUDA_VISIBLE_DEVICES" or not (is_blank(value) or is_service_link(name, value))
    }


def misleading_variables(environ: Mapping[str, str]) -> set[str]:
    """Those that vLLM, torch or the Hub's client would read for themselves, and misread."""
    return {
        name
        for name, value in environ.items()
        if name.startswith(("VLLM_", "HF_", "HUGGINGFACE_", "MASTER_"))
        # "none" is one of the choices of some of vLLM's own variables.
        and (is_service_link(name, value) or (is_blank(value) and not _is_choice(name, value)))
    }


def _is_choice(name: str, value: str) -> bool:
    return name.startswith("VLLM_") and clean(value) == "none"
