"""Accepts the URL of a Hub page where a repo's id is expected."""

import os
import re
from urllib.parse import unquote

from vllm_worker.settings.values import BadValue

_HUB_URL = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://)(?P<path>[^?#]*)", re.IGNORECASE
)
_PAGE = re.compile(
    r"(?P<repo>[\w.-]+(?:/[\w.-]+)??)"
    r"(?:[:@](?P<pin>[^/]+)"
    r"|/(?P<view>tree|blob|resolve|commits?)/(?P<revision>refs/pr/\d+|[^/]+)(?P<rest>/.+)?"
    r"|(?P<talk>/discussions(?:/\d+)?))?"
)
# A Hub id as other tools write it: with LiteLLM's prefix, with a backslash, or with a revision at
# its end.
_AS_ELSEWHERE = re.compile(
    r"(?:hosted_vllm/)?(?P<org>\w[\w.-]*)[/\\](?P<name>\w[\w.-]*)"
    r"(?:@(?P<at>[\w./-]+)|:(?P<commit>main|[0-9a-f]{40}))?"
)


def split_hub_url(reference: str) -> tuple[str, str | None]:
    """Returns the repo's id, and the revision if the URL names one other than main.

    A subfolder of the repo is appended to the id. Any other reference is returned unchanged.
    """
    url = _HUB_URL.match(reference)
    if not url:
        typed = None if os.path.exists(reference) else _AS_ELSEWHERE.fullmatch(reference)
        if not typed:
            return reference, None
        revision = typed["at"] or typed["commit"]
        return f"{typed['org']}/{typed['name']}", None if revision == "main" else revision
    page = _PAGE.fullmatch(url["path"].strip("/").removesuffix(".git"))
    if not page or page["repo"].startswith(("datasets/", "spaces/", "collections/")):
        raise BadValue("is not a model's page on the Hub; give its id, as in org/name")
    folder = unquote(page["rest"] or "") if page["view"] == "tree" else ""
    revision = unquote(page["pin"] or page["revision"] or "main")
    return page["repo"] + folder, None if revision == "main" else revision
