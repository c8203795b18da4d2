"""How large a request and a reply may be."""

import json
import math
from typing import Any

import msgspec

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.jobs.refusals import invalid, refuse
from vllm_worker.jobs.request import Json

MAX_REQUEST_BYTES = 32_000_000
MAX_NESTING = 100
MAX_N = 256
MAX_SEQUENCES = 4096  # prompts times n

# The platform takes 1 MB a chunk and 20 MB a result; leave room for the envelope.
MAX_CHUNK_BYTES = 990_000
MAX_RESULT_BYTES = 19_900_000
# Stream bytes held for one job while the platform takes nothing: about 100,000 tokens.
MAX_BACKLOG_BYTES = 32_000_000


# These may hold schemas or free-form data, which reach the engine's process as text.
_FREE_FORM = frozenset(
    {"messages", "input", "tools", "response_format", "structured_outputs", "text", "output_config"}
)


def check_values(value: object, *, bound_integers: bool = False) -> None:
    """Refuse deep nesting and numbers JSON lacks, level by level so as not to recurse."""
    level: list[Any] = [value]
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is dict:
                below += item.values()
            elif kind is list:
                below += item
            elif kind is float and not math.isfinite(item):
                raise invalid("The input holds NaN or Infinity.", "Send finite numbers only.")
            elif bound_integers and kind is int and not -(2**63) <= item < 2**63:
                raise invalid("The input holds an integer of over 64 bits.", "Send a smaller one.")
        if not below:
            return
        level = below
    raise too_deep()


def too_deep() -> WorkerError:
    return refuse(
        Code.LIMIT_EXCEEDED,
        f"The input is nested more than {MAX_NESTING} levels deep.",
        "Flatten it; in a JSON schema, use $ref for repeated parts.",
    )


def check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise refuse(
            Code.LIMIT_EXCEEDED,
            f"The request is {size:,} bytes; the limit is {MAX_REQUEST_BYTES:,}.",
            "Split it, or send media by URL.",
        )


def encode_body(body: Json) -> bytes:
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
    check_size(len(encoded))
    return encoded


def count_sequences(body: Json) -> tuple[int, int]:
    """The number of prompts and of choices for each, within the limits."""
    batch = body.get("prompt") or body.get("messages")
    is_batch = isinstance(batch, list) and len(batch) > 0 and isinstance(batch[0], str | list)
    prompts = len(batch) if is_batch and isinstance(batch, list) else 1
    n = _whole_number(body.get("n"))
    if n > MAX_N:
        raise refuse(Code.LIMIT_EXCEEDED, f'"n" is above {MAX_N}.', "Spread it over several jobs.")
    if prompts * n > MAX_SEQUENCES:
        raise refuse(
            Code.LIMIT_EXCEEDED,
            f"{prompts} prompts with n={n} make more than {MAX_SEQUENCES} sequences.",
            "Spread them over several jobs.",
        )
    return prompts, n


def _whole_number(n: Any) -> int:
    if n is None:
        return 1
    try:
        # vLLM reads "5" and 5.0 as 5, so the limit must too.
        number = float(n)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not (number >= 1 and number.is_integer()):
        raise invalid('"n" is not a whole number above 0.', f"Send a number from 1 to {MAX_N}.")
    return int(number)


def fits_chunk(output: object) -> bool:
    """Measured in JSON's longest spelling, with everything outside ASCII escaped."""
    return len(json.dumps(output)) <= MAX_CHUNK_BYTES


def result_too_large(what: str = "The result", limit: int = MAX_RESULT_BYTES) -> WorkerError:
    return refuse(
        Code.RESULT_TOO_LARGE,
        f"{what} is larger than the platform carries ({round(limit / 1e6)} MB).",
        "Ask for less in one job: fewer inputs, choices, tokens or logprobs.",
    )


def check_batch(items: int) -> None:
    if items > MAX_SEQUENCES:
        message = f"The batch has {items:,} items; the limit is {MAX_SEQUENCES:,}."
        raise refuse(Code.LIMIT_EXCEEDED, message, "Spread them over several jobs.")
