"""Distinguishes a misspelt field from a caller's own field that only resembles a real one."""

from collections.abc import Iterable

from vllm_worker.system.wording import nearest

# Shorter names are not guessed at, because one letter turns them into another word: "speed",
# "top_a", "users", "mode".
_SHORTEST_GUESSED = 6
_LONGEST_NAME = 40


def typo_of(name: str, known: Iterable[str]) -> str | None:
    """Returns the known field that `name` is a typo of, or None."""
    if len(name) > _LONGEST_NAME:
        return None
    typed = _letters(name)
    by_letters = {_letters(real): real for real in sorted(known)}
    swaps = [typed[:at] + typed[at : at + 2][::-1] + typed[at + 2 :] for at in range(len(typed))]
    for letters in (typed, *swaps):
        if letters in by_letters:
            return by_letters[letters]
    # A name with an extra word, such as "temperature_last", is another field and not a typo.
    alike = [
        letters
        for letters in by_letters
        if len(letters) >= _SHORTEST_GUESSED and abs(len(letters) - len(typed)) <= 1
    ]
    match = nearest(typed, alike, cutoff=0.85)
    return by_letters[match] if match else None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
