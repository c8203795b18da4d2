"""Whether a tokenizer keeps a text as it is, and fits the model's embeddings. Loads no vLLM."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.engine.prompts.form import Vocabulary
from vllm_worker.errors import Blame, WorkerError

logger = logging.getLogger(__name__)

_WORDS = "the capital of a land"
_SAMPLES = (_WORDS, "The café has 12 cats (日本).")
_SPACE_MARKS = ("\u0120", "\u2581")  # how vocabularies spell a space
# Several good models have a few tokens that their embeddings lack. No job may use those.
_SPARE_SHARE = 0.01
_FIX = "Set TOKENIZER_NAME to the tokenizer that the model was trained with."


def truest_tokenizer(labelled: Any, from_file: Callable[[], Any]) -> Any:
    """transformers keeps only the vocabulary of tokenizer.json, and takes the rest from the class
    that the config names. Where that loses text which the file itself keeps, the file wins.
    """
    from tokenizers import Tokenizer

    file, kept = Path(labelled.name_or_path, "tokenizer.json"), _samples_kept(labelled)
    is_rebuilt = type(labelled).__module__.startswith("transformers.models.")
    if kept == len(_SAMPLES) or not is_rebuilt or not file.is_file():
        return labelled
    own = Tokenizer.from_file(str(file))
    own.no_padding()
    decoded = (own.decode(own.encode(text, add_special_tokens=False).ids) for text in _SAMPLES)
    if sum(text.strip() in _SAMPLES for text in decoded) <= kept:
        return labelled
    logger.warning(
        "The tokenizer is labelled %s, which changes text; tokenizer.json is used as it is.",
        type(labelled).__name__,
    )
    return from_file()


def _samples_kept(tokenizer: Any) -> int:
    return sum(_round_trip(tokenizer, text) == text for text in _SAMPLES)


def _round_trip(tokenizer: Any, text: str) -> str:
    try:
        return str(tokenizer.decode(tokenizer.encode(text, add_special_tokens=False))).strip()
    except Exception:  # a vocabulary of proteins, say, has no token for these letters
        return ""


def check_tokenizer(tokenizer: Any, embeddings: int, *, generates: bool) -> None:
    """`embeddings` is how many tokens the model has, or 0 if that is not known."""
    if embeddings and tokenizer.vocab_size > embeddings * (1 + _SPARE_SHARE):
        problem = (
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the model has embeddings"
            f" for {embeddings:,}."
        )
        raise WorkerError(Code.TOKENIZER_UNUSABLE, problem, _FIX, Blame.DEPLOYMENT)
    text = _round_trip(tokenizer, _WORDS) if generates else _WORDS
    if text == _WORDS.replace(" ", "") or any(mark in text for mark in _SPACE_MARKS):
        problem = f'The tokenizer turns "{_WORDS}" into "{text}".'
        raise WorkerError(Code.TOKENIZER_UNUSABLE, problem, _FIX, Blame.DEPLOYMENT)


def token_without_embedding(token: str, id: int, embeddings: int) -> WorkerError:
    message = (
        f"The prompt has the token {token[:40]} (id {id}), and the model has embeddings only for"
        f" ids below {embeddings}."
    )
    hint = (
        "Leave it out. If the chat template writes it, it was added to the tokenizer alone: serve"
        " the weights that were resized for it, or use the model's own tokenizer and template."
    )
    return WorkerError(Code.TOKENIZER_UNUSABLE, message, hint)


def vocabulary_of(tokenizer: Any, generation_ends: int | Iterable[int] | None) -> Vocabulary:
    """`generation_ends` is the `eos_token_id` of the model's generation config."""
    more = [generation_ends] if isinstance(generation_ends, int) else generation_ends or ()
    ids = {id for id in (tokenizer.eos_token_id, *more) if isinstance(id, int) and id >= 0}
    marks = dict(tokenizer.get_added_vocab())
    stops = {mark for mark, id in marks.items() if id in ids} | {tokenizer.eos_token}
    return Vocabulary(marks, sorted(filter(None, stops)))
