"""Checks an HTTP request's API key or, if the worker has none, where the request comes from."""

import hmac
from collections.abc import Mapping

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.privacy.web_pages import has_foreign_host, is_from_foreign_page, is_this_machine
from vllm_worker.settings import Settings


def refusal_of(headers: Mapping[str, str], settings: Settings) -> WorkerError | None:
    """The names of `headers` are in lower case, and their values were decoded as Latin-1."""
    if settings.api_key:
        return _without_the_key(headers, settings.api_key.get_secret_value())
    if settings.on_platform:  # RunPod's gateway has checked its own key
        return None
    is_on_loopback = settings.host != "0.0.0.0" and is_this_machine(settings.host)
    if is_on_loopback and has_foreign_host(headers):
        message = "This worker has no API_KEY, so it answers only to the name localhost."
        hint = "Call it as localhost or 127.0.0.1. Behind a proxy, set API_KEY."
        return WorkerError(Code.UNAUTHORIZED, message, hint, status=403)
    if is_from_foreign_page(headers, settings.flags.get("allowed_origins", ())):
        message = "This worker has no API_KEY, so it does not answer other sites' web pages."
        hint = "Set API_KEY, or name the page's origin in ALLOWED_ORIGINS."
        return WorkerError(Code.UNAUTHORIZED, message, hint, status=403)
    return None


def for_anyone(error: WorkerError) -> WorkerError:
    """The error for a caller with no key. It drops the message, which may name private files."""
    return error.copy(message="The worker cannot serve.", hint="Read its log.")


def _without_the_key(headers: Mapping[str, str], key: str) -> WorkerError | None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offers = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if any(hmac.compare_digest(offer.encode(), key.encode()) for offer in offers):
        return None
    hint = "Send the worker's API_KEY as `Authorization: Bearer <key>` or `x-api-key`."
    return WorkerError(Code.UNAUTHORIZED, "The API key is missing or wrong.", hint)
