"""Turns the Hub's error replies into WorkerErrors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.download.retries import RateLimited


@dataclass(frozen=True)
class HubErrors:
    endpoint: str
    repo_id: str
    has_token: bool

    def unreachable(self, cause: str) -> WorkerError:
        return WorkerError(
            Code.HUB_UNREACHABLE,
            f"{self.endpoint} did not deliver {self.repo_id} ({cause}).",
            "Check the network and HF_ENDPOINT, or fill a volume with `vllm-worker fetch`.",
            Blame.HOST,
        )

    def refusal(self, status: int, headers: Mapping[str, str], revision: str | None) -> WorkerError:
        """`revision` is given for a request for a listing, and is None for a download."""
        repo, reason = self.repo_id, headers.get("X-Error-Code")
        has_token, said = self.has_token, headers.get("X-Error-Message")
        if status == 429:
            hint = "Try again later." if has_token else "Set HF_TOKEN, which raises the limit."
            message = f"The Hub is rate-limiting requests for {repo}."
            limited = RateLimited(Code.HUB_RATE_LIMITED, message, hint, Blame.HOST)
            reset = re.search(r"\bt\s*=\s*(\d+)", headers.get("RateLimit", ""))
            if reset:
                limited.retry_after = float(reset[1]) + 1
            elif headers.get("Retry-After", "").isdecimal():
                limited.retry_after = float(headers["Retry-After"])
            return limited
        if reason == "GatedRepo":
            code, message = Code.MODEL_GATED, f"{repo} is gated, and "
            message += "this token has no access." if has_token else "HF_TOKEN is not set."
            hint = f"Accept its terms at {self.endpoint}/{repo}; set HF_TOKEN to that account's."
        elif reason == "RevisionNotFound":
            code, message = Code.REVISION_NOT_FOUND, f"{repo} has no revision {revision}."
            hint = "Set the revision to one of its branches, tags or commits."
        elif status == 403 and not reason and said:
            code, message = Code.MODEL_GATED, f"The Hub refuses {repo} to this token: {said[:300]}"
            hint = "In the token's settings, allow it to read this repo and public gated repos."
        elif status not in (401, 403, 404) or (revision is None and not reason and status != 401):
            # This includes a download link that the CDN refuses. The next attempt gets a new link.
            return self.unreachable(f"HTTP {status}")
        elif status == 401 and has_token and reason != "RepoNotFound":
            code, message = Code.HUB_TOKEN_INVALID, f"The Hub refused HF_TOKEN for {repo}."
            hint = "Set HF_TOKEN to a valid token with read access."
        elif status in (401, 403):
            code = Code.MODEL_PRIVATE
            message = f"{repo} is private, or does not exist: the Hub does not tell which"
            message += " to this token." if has_token else " without a token."
            hint = "Check the spelling; for a private repo, set HF_TOKEN to a token that reads it."
        else:
            code, message = Code.MODEL_NOT_FOUND, f"{repo} is not on the Hub, nor a folder here."
            hint = "Check the spelling, and that HF_TOKEN's account can see the repo."
        return WorkerError(code, message, hint, Blame.DEPLOYMENT)
