"""How well a model predicts fixed texts. That shows broken weights, and any change of numbers."""

import math
import statistics
from pathlib import Path
from typing import Literal

import msgspec

from vllm_worker.client.callers import Caller
from vllm_worker.client.endpoint_spec import invalid_option
from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.jobs.request import COMPLETIONS
from vllm_worker.system.text import parse_loose_json

# Plain and repetitive, so that even a model that has only seen chats predicts them well.
_TEXTS = (
    "The sun rises in the east and sets in the west. There are seven days in a week: Monday, "
    "Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday. There are twelve months in a year, "
    "and the first month of the year is January. The sun rises in the east and sets in the west.",
    "def add(a, b):\n    return a + b\n\n\ndef subtract(a, b):\n    return a - b\n\n\n"
    "def multiply(a, b):\n    return a * b\n\n\nprint(add(1, 2))\nprint(subtract(1, 2))\n",
    "One, two, three, four, five. Un, deux, trois, quatre, cinq. Uno, dos, tres, cuatro, cinco. "
    "Eins, zwei, drei, vier, fünf. 1, 2, 3, 4, 5, 6, 7, 8, 9, 10.",
)
# Random weights score at chance or a little worse, and a working model far better.
_MARGIN_TO_CHANCE = 1.0


class Scores(msgspec.Struct):
    """The file that `check --save` writes."""

    format_version: Literal[1]
    model: str
    tokens: list[str]
    logprobs: list[float]

    @property
    def loss(self) -> float:
        return -statistics.fmean(self.logprobs)

    def check_against_chance(self, vocabulary: int) -> None:
        chance = math.log(vocabulary)
        if not self.loss < chance - _MARGIN_TO_CHANCE:
            message = (
                f"The model predicts ordinary text no better than chance: its loss is "
                f"{self.loss:.2f} for each token, and guessing gives {chance:.2f}."
            )
            hint = "Check that the weights, the tokenizer and QUANTIZATION belong together."
            raise WorkerError(Code.CHECK_FAILED, message, hint)

    def distance_to(self, earlier: "Scores") -> float:
        """The mean difference of the logprobs."""
        if self.tokens != earlier.tokens:
            message = "The texts are split into other tokens than in the saved run."
            raise WorkerError(Code.CHECK_FAILED, message, "Compare runs with the same tokenizer.")
        pairs = zip(self.logprobs, earlier.logprobs, strict=True)
        return statistics.fmean(abs(now - then) for now, then in pairs)


def score(caller: Caller, model: str) -> Scores:
    scores = Scores(1, model, [], [])
    for text in _TEXTS:
        body = {"prompt": text, "echo": True, "logprobs": 0, "max_tokens": 1, "temperature": 0}
        reply = msgspec.convert(caller.route(COMPLETIONS, body), _Reply)
        found = reply.choices[0].logprobs
        # The first token has no logprob, and the last was generated.
        scores.tokens += found.tokens[1:-1]
        scores.logprobs += msgspec.convert(found.token_logprobs[1:-1], list[float])
    return scores


class _Logprobs(msgspec.Struct):
    tokens: list[str]
    token_logprobs: list[float | None]


class _Choice(msgspec.Struct):
    logprobs: _Logprobs


class _Reply(msgspec.Struct):
    choices: list[_Choice]


def read_scores(path: Path) -> Scores:
    try:
        scores = msgspec.convert(parse_loose_json(path.read_bytes()), Scores)
        if len(scores.tokens) != len(scores.logprobs):
            raise ValueError("it has not one logprob for each token")
    except (OSError, ValueError, msgspec.ValidationError) as error:
        reason = getattr(error, "strerror", None) or error
        message = f"{path} is not a run that `check --save` wrote: {reason}."
        raise invalid_option(message, "Name another file.") from None
    return scores


def write_scores(path: Path, scores: Scores) -> None:
    try:
        path.write_bytes(msgspec.json.encode(scores) + b"\n")
    except OSError as error:
        raise invalid_option(
            f"{path} cannot be written: {error.strerror}.", "Name another."
        ) from None
