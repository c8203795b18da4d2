"""A Hub page's address, pasted where its id was meant."""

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


def split_hub_url(reference: str) -> tuple[str, str | None]:
    """The repo id, and the revision if the URL names one other than main.

    Anything that is not a Hub URL comes back as it is.
    """
    url = _HUB_URL.match(reference)
    if not url:
        return reference, None
    page = _PAGE.fullmatch(url["path"].strip("/").removesuffix(".git"))
    if not page or page["repo"].startswith(("datasets/", "spaces/", "collections/")):
        raise BadValue("is not a model's page on the Hub; give its id, as in org/name")
    if page["view"] == "tree" and page["rest"]:
        raise BadValue("points at a folder inside a repo; download it and give its path")
    revision = unquote(page["pin"] or page["revision"] or "main")
    return page["repo"], None if revision == "main" else revision
