"""What one job used, and for whom. It goes into the job's log line and its span."""

import math
from collections import defaultdict
from collections.abc import Mapping

Value = str | int | float | bool | None

_LONGEST_TEXT = 200
_MOST_FIELDS = 20
_MOST_PARTS = 200


def bounded(text: str | None) -> str | None:
    """A lone surrogate is escaped too, as no collector could take it."""
    return text and text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()


class Usage:
    def __init__(self) -> None:
        self.fields: dict[str, Value] = {}
        # Tokens in and out, by model and user.
        self._parts: dict[tuple[str | None, str | None], list[int]] = defaultdict(lambda: [0, 0])
        self._has_tokens = False

    def add(self, model: str | None, user: str | None, tokens: tuple[int, int] | None) -> None:
        key = (bounded(model), bounded(user))
        if key == (None, None) and not tokens:
            return
        part = self._parts[
            key if key in self._parts or len(self._parts) < _MOST_PARTS else (None, None)
        ]
        if tokens:
            self._has_tokens = True
            part[0] += tokens[0]
            part[1] += tokens[1]

    def annotate(self, fields: Mapping[str, object]) -> None:
        checked = {bounded(name) or "": _checked(name, value) for name, value in fields.items()}
        if len(self.fields | checked) > _MOST_FIELDS:
            raise ValueError(f"a job can have at most {_MOST_FIELDS} fields")
        self.fields |= checked

    def summary(self) -> dict[str, object]:
        """A model or user is named if the job had only one. `parts` then tells them apart."""
        models, users = ({key[at] for key in self._parts} for at in (0, 1))
        models.discard(None)
        tokens = [sum(part[at] for part in self._parts.values()) for at in (0, 1)]
        summary: dict[str, object] = {
            "model": models.pop() if len(models) == 1 else None,
            "user": users.pop() if len(users) == 1 else None,
            "input_tokens": tokens[0] if self._has_tokens else None,
            "output_tokens": tokens[1] if self._has_tokens else None,
        }
        if len(models) > 1 or len(users) > 1:
            summary["parts"] = [
                {"model": model, "user": user, "input_tokens": part[0], "output_tokens": part[1]}
                for (model, user), part in self._parts.items()
            ]
        return summary | ({"fields": self.fields} if self.fields else {})


def _checked(name: str, value: object) -> Value:
    if isinstance(value, str):
        return bounded(value)
    if isinstance(value, int | float) and abs(value) < 2**63 and math.isfinite(value):
        return value
    if value is not None:
        raise TypeError(f"the field {name} must be text, a number, True, False or None")
    return None
