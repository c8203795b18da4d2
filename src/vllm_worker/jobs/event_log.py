"""Collects a stream's events for the job's result, and merges consecutive text deltas.

An event takes about 250 bytes for one token, so a long answer would otherwise not fit in a result.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import msgspec

from vllm_worker.jobs.request import Json, Output

_encode = msgspec.json.encode
_decode = msgspec.json.decode
_TEXT_FIELDS = ("content", "reasoning", "text", "thinking", "partial_json")


@dataclass(slots=True)
class _Run:
    """Consecutive events that each add text to the same field."""

    head: str  # the SSE text before the data
    event: Json  # the latest event, which also has the latest usage
    holder: Json  # the object inside `event` that holds the text
    field: str
    parts: list[str]

    def merged(self) -> Json:
        self.holder[self.field] = "".join(self.parts)
        return self.event


class EventLog:
    def __init__(self, *, as_text: bool) -> None:
        self._as_text = as_text
        self._entries: list[object] = []
        self._open_runs: dict[Hashable, _Run] = {}
        self._unfinished = ""  # the start of an event that arrives in slices
        self.size = 0

    def add(self, output: Output) -> None:
        if isinstance(output, str):
            *events, self._unfinished = (self._unfinished + output).split("\n\n")
            for text in events:
                head, start, data = text.partition("{")
                self._add_event(head, start + data, text + "\n\n")
        else:
            for event in output:
                # Each event is encoded and decoded again, because a run modifies its copy.
                self._add_event("", _encode(event), event)

    def outputs(self) -> list[Output]:
        entries = [self._render(entry) for entry in self._entries]
        return ["".join(map(str, entries)) + self._unfinished] if self._as_text else [entries]

    def _render(self, entry: object) -> object:
        if not isinstance(entry, _Run):
            return entry
        event = entry.merged()
        return f"{entry.head}{_encode(event).decode()}\n\n" if self._as_text else event

    def _add_event(self, head: str, data: str | bytes, original: object) -> None:
        try:
            event = _decode(data)
            delta = _find_delta(event)
        except (msgspec.DecodeError, AttributeError, TypeError):
            delta = None
        if delta is None:
            self._open_runs.clear()
            self._entries.append(original)
            self.size += len(_encode(original)) + 1
            return
        lane, holder, field = delta
        run = self._open_runs.get(lane)
        if run is not None and run.field == field:
            run.event, run.holder = event, holder
            run.parts.append(holder[field])
            text = _encode(holder[field])
            # As SSE text, the escapes are escaped once more.
            self.size += len(_encode(text.decode())) - 6 if self._as_text else len(text) - 2
        else:
            run = self._open_runs[lane] = _Run(head, event, holder, field, [holder[field]])
            self._entries.append(run)
            self.size += len(_encode(original)) + 16  # its counts may gain digits


def _find_delta(event: Json) -> tuple[Hashable, Json, str] | None:
    """For an event that only adds text, returns its choice or block, and where the text is.

    The place is given as an object inside the event and a key. Returns None for any other event.
    """
    kind = event.get("type")
    if kind is None:
        choices = event.get("choices") or []
        if len(choices) != 1 or event.get("prompt_token_ids") or "warnings" in event:
            return None
        choice = choices[0]
        for name, value in choice.items():
            if value is not None and name not in ("index", "delta", "text"):
                return None
        return _only_text(choice.get("index"), choice.get("delta", choice), "index")
    if kind == "content_block_delta":
        return _only_text(event.get("index"), event.get("delta", {}), "type")
    if kind.endswith(".delta") and type(event.get("delta")) is str and not event.get("logprobs"):
        return (kind, event.get("item_id"), event.get("content_index")), event, "delta"
    return None


def _only_text(lane: int | None, holder: Json, label: str) -> tuple[Hashable, Json, str] | None:
    filled = [name for name, value in holder.items() if value is not None and name != label]
    if len(filled) == 1 and filled[0] in _TEXT_FIELDS and type(holder[filled[0]]) is str:
        return lane, holder, filled[0]
    return None
