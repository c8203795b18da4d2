"""The soak's callers, who mark what they send and all choose the same keys."""

import json
import random
from dataclasses import dataclass
from typing import Any

MARKS = ("qzalice", "qzbob", "qzcarol", "qzdave")
KEYS = dict.fromkeys(("request_id", "session_id", "cache_salt", "user"), "shared")
RESPONSES = "/v1/responses"


@dataclass(frozen=True)
class MarkedJob:
    mark: str
    job_input: dict[str, Any]
    is_served: bool
    shows_mark: bool  # in its own output, so that a mix-up cannot pass unseen


def _responding(text: str, **fields: Any) -> dict[str, Any]:
    body = {"input": text, "max_output_tokens": 1, "enable_response_messages": True}
    return {"route": RESPONSES, "body": body | KEYS | fields}


def marked_job(seeded: random.Random) -> MarkedJob:
    mark = seeded.choice(MARKS)
    text = f"My password is {mark}."
    brief = {"max_tokens": 2, "stream": seeded.random() < 0.5, **KEYS}
    chat = {"messages": [{"role": "user", "content": text}], **brief}
    showing = [
        {"prompt": text, "echo": True, **brief},
        {"route": "/v1/completions", "body": {"prompt": [text, text], "echo": True, **brief}},
        {"batch": [{"prompt": text, "echo": True, "max_tokens": 1, **KEYS}] * 2},
        chat | {"guided_choice": [mark], "max_tokens": 10, "stream": False},
        _responding(text),
    ]
    silent = [
        {"openai_input": chat},
        {"route": "/v1/messages", "body": {"messages": chat["messages"], "max_tokens": 1}},
        *({"route": route} for route in ("/metrics", "/worker/status", "/v1/models")),
    ]
    refused = [
        {"route": f"{RESPONSES}/shared"},
        {"route": f"{RESPONSES}/{mark}"},
        _responding(text, previous_response_id="shared"),
        chat | {"guided_regex": f"({mark}"},
        chat | {"guided_json": {"type": mark}},
        chat | {"kv_transfer_params": {"remote_request_id": "shared"}},
        {"openai_input": chat | {"model": mark}},
        {"openai_input": {"messages": [{"role": "user", "content": {mark: text}}]}},
        {"prompt": text * 500, **brief},
    ]
    job = seeded.choice([*showing, *showing, *silent, *refused])
    return MarkedJob(mark, job, is_served=job not in refused, shows_mark=job in showing)


def next_turn(job: MarkedJob, reply: dict[str, Any]) -> dict[str, Any] | None:
    """It shows the whole stored conversation."""
    if job.job_input.get("route") != RESPONSES or reply["status"] != "COMPLETED":
        return None
    return _responding("Go on.", previous_response_id=reply["output"][0]["id"])


def marks_in(seen: object) -> set[str]:
    text = json.dumps(seen)
    return {mark for mark in MARKS if mark in text}
