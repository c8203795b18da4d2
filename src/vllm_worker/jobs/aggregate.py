"""A job's final result: its outputs in the same shape, without the repetition of a stream."""

from typing import Any

import msgspec

from vllm_worker.jobs import limits
from vllm_worker.jobs.event_log import EventLog
from vllm_worker.jobs.request import Json, Output
from vllm_worker.jobs.token_stream import extend

_encode = msgspec.json.encode
# Outputs wait unmerged up to this size, which keeps `add` cheap and memory small.
_PENDING_BYTES = 64_000


class Aggregate:
    def __init__(self) -> None:
        self._pending: list[Any] = []
        self._pending_bytes = 0
        self._log: _TokenLog | EventLog | _PlainLog | None = None

    def add(self, output: Output) -> None:
        """Raises WorkerError as soon as the result is known not to fit the platform's limit."""
        self._pending.append(output)
        self._pending_bytes += len(_encode(output))
        merged_bytes = self._log.size if self._log else 0
        if self._pending_bytes > min(_PENDING_BYTES, limits.MAX_RESULT_BYTES - merged_bytes):
            self._merge()
            if self._log and self._log.size > limits.MAX_RESULT_BYTES:
                raise limits.result_too_large()

    def outputs(self) -> list[Output]:
        self._merge()
        return self._log.outputs() if self._log else []

    def _merge(self) -> None:
        for output in self._pending:
            self._log = self._log or _log_for(output)
            self._log.add(output)
        self._pending, self._pending_bytes = [], 0


class _PlainLog:
    def __init__(self) -> None:
        self._outputs: list[Output] = []
        self.size = 0

    def add(self, output: Output) -> None:
        self._outputs.append(output)
        self.size += len(_encode(output))

    def outputs(self) -> list[Output]:
        return list(self._outputs)


class _TokenLog:
    """One output in the `tokens` shape, with each choice's text as one string."""

    def __init__(self) -> None:
        self._choices: list[Json] = []
        self._last: Json = {}
        self.size = 0

    def add(self, output: Json) -> None:
        self._last = output
        while len(self._choices) < len(output["choices"]):
            self._choices.append({"tokens": [], "finish_reason": None})
            self.size += 160  # a choice's keys and finish reason
        for merged, choice in zip(self._choices, output["choices"], strict=False):
            for name, value in choice.items():
                if name == "finish_reason":
                    merged[name] = value or merged[name]
                elif value:
                    text = "".join(value) if name == "tokens" else None
                    extend(merged, name, value if text is None else [text])
                    self.size += len(_encode(text or value)) - (1 if text is None else 2)

    def outputs(self) -> list[Output]:
        choices = [choice | {"tokens": ["".join(choice["tokens"])]} for choice in self._choices]
        return [self._last | {"choices": choices}]


def _log_for(first: Output) -> "_TokenLog | EventLog | _PlainLog":
    if isinstance(first, list):
        return EventLog(as_text=False)
    if isinstance(first, str):
        is_sse = first.startswith(("data: ", "event: ", ": "))
        return EventLog(as_text=True) if is_sse else _PlainLog()
    is_batch = first.keys() - {"failure"} == {"choices", "usage"}
    return _TokenLog() if is_batch else _PlainLog()
