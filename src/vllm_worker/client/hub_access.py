"""Makes sure that a worker will be allowed to fetch its model."""

import logging
from collections.abc import Iterator
from urllib.parse import quote

import requests

from vllm_worker.client.endpoint_spec import EndpointSpec
from vllm_worker.client.model_profile import ModelProfile
from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store import Bucket, HubRepo

logger = logging.getLogger(__name__)


def give_access(model: ModelProfile, spec: EndpointSpec, *, may_add_token: bool) -> Iterator[str]:
    """Adds the Hub's token to the spec if the model needs it, and warns of other missing access."""
    from huggingface_hub import get_token

    has_token = spec.env.keys() & {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}
    closed = "" if has_token else " and ".join(_repos_that_need_a_token(model))
    if closed:
        own = model.settings.hf_token
        token = own.get_secret_value() if own else get_token()
        if not (token and may_add_token):
            message = f"{closed} is gated or private, and there is no token to give the endpoint."
            hint = "Set HF_TOKEN." if may_add_token else "Add HF_TOKEN to the file's `secrets`."
            raise WorkerError(Code.MODEL_GATED, message, hint, Blame.DEPLOYMENT)
        spec.env["HF_TOKEN"] = token
        yield f"{closed} is gated or private, so your HF_TOKEN goes into the endpoint's variables."
    has_keys = any(name.startswith(("AWS_", "TOS_")) for name in spec.env)
    for reference in dict.fromkeys(inventory.reference for inventory in model.inventories.values()):
        if isinstance(reference, Bucket) and not has_keys:
            yield f"warning: no keys for {reference} are sent. Name them in `secrets` or --env."


def _repos_that_need_a_token(model: ModelProfile) -> list[str]:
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
