"""Enforces the limits on the size of a request, and defines those on a reply."""

import json
import math
from typing import Any

import msgspec

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.jobs.refusals import invalid, refuse
from vllm_worker.jobs.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Json
from vllm_worker.limits import JobLimits, exceeded

MAX_NESTING = 100
# The limit on each of the _STOP_FIELDS, because the engine checks them for every token.
MAX_STOP_BYTES = 64_000
_STOP_FIELDS = ("stop", "stop_sequences", "stop_token_ids", "bad_words")
_POOLED = (
    "input",
    "texts",
    "documents",
    "queries",
    "text_1",
    "text_2",
    "data_1",
    "data_2",
    "items",
)
_PARTS_PER_MESSAGE = 3

# The platform takes 1 MB a chunk and 20 MB a result; leave room for the envelope.
MAX_CHUNK_BYTES = 990_000
MAX_RESULT_BYTES = 19_900_000
# How much of one job's stream is buffered while RunPod accepts nothing: about 100,000 tokens.
MAX_BACKLOG_BYTES = 32_000_000


# These may hold schemas or free-form data. They reach the engine's process as text, so their
# integers need no bound.
_FREE_FORM = frozenset(
    {"messages", "input", "tools", "response_format", "structured_outputs", "text", "output_config"}
)


def check_values(value: object, *, bound_integers: bool = False) -> int:
    """Refuses deep nesting, NaN and Infinity, and returns the number of values.

    A long list of token ids adds only two to the count. The walk goes level by level, so deep input
    cannot overflow the stack.
    """
    level: list[Any] = [value]
    count = 0
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        count += len(level)
        for item in level:
            kind = type(item)
            if kind is dict:
                below += item.values()
            elif kind is list:
                is_long_list_of_ids = len(item) > 8 and set(map(type, item)) == {int}
                below += (min(item), max(item)) if is_long_list_of_ids else item
            elif kind is float and not math.isfinite(item):
                raise invalid("The input holds NaN or Infinity.", "Send finite numbers only.")
            elif bound_integers and kind is int and not -(2**63) <= item < 2**63:
                raise invalid("The input holds an integer of over 64 bits.", "Send a smaller one.")
        if not below:
            return count
        level = below
    raise too_deep()


def too_deep() -> WorkerError:
    return refuse(
        Code.LIMIT_EXCEEDED,
        f"The input is nested more than {MAX_NESTING} levels deep.",
        "Flatten it; in a JSON schema, use $ref for repeated parts.",
    )


def encode_body(body: Json, limits: JobLimits) -> bytes:
    # vLLM accepts any integer, and then fails to send it to its engine's process.
    check_values([body[name] for name in body.keys() - _FREE_FORM], bound_integers=True)
    try:
        encoded = msgspec.json.encode(body)
    except UnicodeError:
        raise invalid(
            "The input holds half of a Unicode surrogate pair, which is not text.",
            "Cut strings between characters, not between UTF-16 units.",
        ) from None
    except (TypeError, ValueError, OverflowError):
        raise invalid("The input holds a value that is not JSON.", "Send plain JSON.") from None
    limits.check("max_job_bytes", len(encoded), "bytes")
    for name in body.keys() & _STOP_FIELDS if len(encoded) > MAX_STOP_BYTES else ():
        if len(msgspec.json.encode(body[name])) > MAX_STOP_BYTES:
            message = f'"{name}" is over its limit of {MAX_STOP_BYTES:,} bytes.'
            raise refuse(Code.LIMIT_EXCEEDED, message, "Send a shorter one.")
    return encoded


def count_sequences(body: Json, route: str, limits: JobLimits) -> tuple[int, int]:
    """Checks and returns the number of prompts, and the number of choices for each."""
    lists = [body.get("prompt") or body.get("messages"), body.get("prompt_embeds")]
    if route not in (CHAT, COMPLETIONS, RESPONSES, MESSAGES):
        lists += map(body.get, _POOLED)
    counts = [
        len(one)
        for one in lists
        if isinstance(one, list) and one and isinstance(one[0], str | list)
    ]
    prompts, n = max(counts, default=1), _whole_number(body.get("n"))
    limits.check("max_job_n", n, 'choices ("n")')
    limits.check("max_job_sequences", prompts * n, "sequences (prompts times n)")
    return prompts, n


def count_messages(body: Json, limits: JobLimits) -> int:
    """Checks and returns the number of messages and tools.

    It is limited because vLLM validates and renders each one on the event loop that all jobs share.
    """
    messages: list[object] = []
    for name in ("messages", "input", "inputs", "previous_input_messages", "tools", *_POOLED[2:]):
        items = body.get(name)
        if isinstance(items, list):
            for item in items:
                is_chat = type(item) is list and item and type(item[0]) is not int
                if is_chat or type(item) is dict or name == "messages":
                    messages += item if is_chat else [item]
    limits.check("max_job_messages", len(messages), "messages and tools")
    parts = sum(
        len(part)
        for message in (*messages, {"content": body.get("system")})
        if type(message) is dict
        for part in message.values()
        if type(part) is list
    )
    most = _PARTS_PER_MESSAGE * limits.max_job_messages
    if parts > most:
        fact = f"The messages have {parts:,} parts and calls"
        raise exceeded(fact, most, f"{_PARTS_PER_MESSAGE} times MAX_JOB_MESSAGES")
    return max(len(messages), parts // _PARTS_PER_MESSAGE)


def _whole_number(n: object) -> int:
    if n is None:
        return 1
    try:
        # vLLM reads "5" and 5.0 as 5, so the limit must too.
        number = float(n) if isinstance(n, int | float | str) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not (number >= 1 and number.is_integer()):
        raise invalid('"n" is not a whole number above 0.', "Send 1 or more.")
    return int(number)


def fits_chunk(output: object) -> bool:
    """Whether the output fits in one stream chunk, even with all non-ASCII text escaped."""
    return len(json.dumps(output)) <= MAX_CHUNK_BYTES


def result_too_large(what: str = "The result", limit: int = MAX_RESULT_BYTES) -> WorkerError:
    return refuse(
        Code.RESULT_TOO_LARGE,
        f"{what} is larger than the platform carries ({round(limit / 1e6)} MB).",
        "Ask for less in one job: fewer inputs, choices, tokens or logprobs.",
    )
