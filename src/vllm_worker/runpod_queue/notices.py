"""The event that ends a stream whose next output could not be delivered."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from vllm_worker.errors import WorkerError

_SSE_STARTS = ("data:", "event:", ": ")


@dataclass(frozen=True)
class Notice:
    event: object
    # False for a whole reply, which its caller reads from the result if it is the only output.
    is_needed: bool = True


NewNotice = Callable[[object, WorkerError], Notice]


def notice_like(output: object, error: WorkerError) -> Notice:
    """For a stream of which nothing is known but the output that failed."""
    fields = error.to_dict()
    if isinstance(output, str) and output.startswith(_SSE_STARTS):
        # Anthropic's clients raise on the event's name, and OpenAI's on its "error".
        name = "event: error\n" if output.startswith("event:") else ""
        return Notice(f"{name}data: {json.dumps({'type': 'error', 'error': fields})}\n\n")
    # Native readers look for "failure", and OpenAI's clients behind the gateway for "error".
    return Notice({"failure": fields, "error": fields})
