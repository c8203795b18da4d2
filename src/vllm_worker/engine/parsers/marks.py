"""The marks around a model's thought, and where a prompt or a reply stands between them."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Marks:
    start: str
    end: str

    def are_open_after(self, tokenizer: Any, prompt: Sequence[int]) -> bool:
        turn = self.last_turn(tokenizer, prompt)
        return self.start in turn and self.end not in turn.rpartition(self.start)[2]

    def last_turn(self, tokenizer: Any, prompt: Sequence[int]) -> str:
        """What the model goes on from. A mark in an earlier turn is only somebody's text."""
        framing = _framing(tokenizer, self)
        backwards = list(itertools.takewhile(lambda token: token not in framing, reversed(prompt)))
        return str(tokenizer.decode(backwards[::-1], skip_special_tokens=False))

    def reply_text(self, tokenizer: Any, reply: Sequence[int]) -> str:
        """With these marks, which a request may have had skipped as special, and no others."""
        framing = _framing(tokenizer, self)
        words = [token for token in reply if token not in framing]
        return str(tokenizer.decode(words, skip_special_tokens=False)).lstrip()


def marks_of(parser: Any) -> Marks | None:
    """Those that one of vLLM's parsers reads in this request, if it names them."""
    reasoning = parser.reasoning_parser
    if reasoning and reasoning.reasoning_start_str and reasoning.reasoning_end_str:
        return Marks(reasoning.reasoning_start_str.strip(), reasoning.reasoning_end_str.strip())
    return None


@functools.lru_cache(maxsize=4)
def _framing(tokenizer: Any, marks: Marks) -> frozenset[int]:
    """The tokens that are neither text nor a part of the marks, such as a turn's start."""
    tokens = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    texts = {token: tokenizer.decode([token], skip_special_tokens=False) for token in tokens}
    both = marks.start + marks.end
    return frozenset(token for token, text in texts.items() if text.strip() not in both)
