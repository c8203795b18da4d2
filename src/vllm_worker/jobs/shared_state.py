"""Guards the fields that name state which outlives a job, and so may be another caller's.

engine/front removes request ids and media uuids on every route. This module warns the caller of
that, and refuses the transfer parameters.
"""

from vllm_worker.codes import Code
from vllm_worker.jobs.refusals import refuse
from vllm_worker.jobs.request import RESPONSES, Json

# These fields name hosts, and blocks of memory that hold what other requests have computed.
_TRANSFERS = ("kv_transfer_params", "ec_transfer_params")


def refuse_transfers(fields: Json) -> None:
    extras = fields.get("vllm_xargs")  # vLLM merges the two places
    for name in _TRANSFERS:
        if fields.get(name) or (isinstance(extras, dict) and name in extras):
            raise refuse(
                Code.UNSUPPORTED_FIELD,
                f'"{name}" reaches the caches of other requests, so it is not open to callers.',
                "Leave it out. Behind a router of their own, the owner can set "
                "ALLOW_TRANSFER_PARAMS=true.",
            )


def warn_of_ignored_keys(fields: Json, route: str, warnings: list[str]) -> None:
    if route == RESPONSES and fields.pop("request_id", None) is not None:
        warnings.append('"request_id" is ignored: the worker chooses the id of a response.')
    if _has_named_media(fields.get("messages") or fields.get("input")):
        warnings.append('"uuid" is ignored: the worker recognises media by their content.')


def _has_named_media(messages: object) -> bool:
    for message in messages if isinstance(messages, list) else ():
        parts = message.get("content") if isinstance(message, dict) else None
        if isinstance(parts, list) and any(isinstance(p, dict) and p.get("uuid") for p in parts):
            return True
    return False
