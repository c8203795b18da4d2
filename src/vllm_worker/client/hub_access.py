"""Whether a worker will need a token to fetch a model."""

import logging
from urllib.parse import quote

import requests

from vllm_worker.client.model_profile import ModelProfile
from vllm_worker.store import HubRepo

logger = logging.getLogger(__name__)


def repos_that_need_a_token(model: ModelProfile) -> list[str]:
    """Asks the Hub for one file of each repo, with no token."""
    hub = (model.settings.variables.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    closed = []
    for inventory in model.inventories.values():
        repo = inventory.reference
        if not isinstance(repo, HubRepo):
            continue
        name = next(iter(inventory.findings.weights), "tokenizer_config.json")
        path = "/".join(filter(None, (repo.subfolder, name)))
        url = f"{hub}/{repo.repo_id}/resolve/{quote(repo.revision, safe='')}/{quote(path)}"
        try:
            reply = requests.get(url, headers={"Range": "bytes=0-0"}, timeout=15, stream=True)
        except requests.RequestException:
            logger.warning("The Hub cannot be asked whether %s needs a token.", repo.repo_id)
            continue
        with reply:
            hides_it = reply.headers.get("X-Error-Code") == "RepoNotFound"
            if reply.status_code in (401, 403) or hides_it:
                closed.append(repo.repo_id)
    return list(dict.fromkeys(closed))
