"""A handler that rejects jobs with a credit card number, and hides e-mail addresses in replies.

python examples/guardrail.py --test_input '{"input": {"prompt": "Write to me at"}}'
"""

import json
import re
from typing import Any

import vllm_worker

CARD_NUMBER = re.compile(r"\b(?:\d[ -]?){13,19}\b")
EMAIL = re.compile(r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+")


def hide_addresses(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: hide_addresses(item) for key, item in value.items()}
    if isinstance(value, list):
        return [hide_addresses(item) for item in value]
    return EMAIL.sub("[e-mail]", value) if isinstance(value, str) else value


async def handler(job: dict[str, Any]) -> dict[str, Any]:
    if CARD_NUMBER.search(json.dumps(job["input"])):
        raise vllm_worker.WorkerError("blocked", "The input holds a card number.", "Remove it.")
    # Do not stream: an address that is split between two chunks would not be found.
    reply = await vllm_worker.generate(job["input"])
    return dict(hide_addresses(reply))


if __name__ == "__main__":
    vllm_worker.start(handler)
